"""What the tasks that hold the Conformer share: its config keys, and the sizes of its input."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.audio.features import Filterbank
from bestrq_jax.models.conformer import UNLIMITED
from bestrq_jax.models.encoder import check_sizes, make_filterbank
from bestrq_jax.tasks import checks

_FEATURES = ("mels", "window_ms", "hop_ms", "floor", "subsampling")
_SIZES = (
    "normalisation",
    "conv_channels",
    "layers",
    "width",
    "heads",
    "ffn",
    "kernel",
    "positions",
)

KEYS = tuple(f"model.{key}" for key in (*_FEATURES, *_SIZES))
FROZEN = {"nothing": (), "front_end": ("encoder.front_end.",), "encoder": ("encoder.",)}
"""By `model.freeze`, the starts of the names of the weights that are not trained."""
ADAPTABLE = ("model.floor", "model.normalisation")


def filterbank_of(config: ConfigDict) -> Filterbank:
    return make_filterbank(**{key: config.model[key] for key in _FEATURES})


def options_of(config: ConfigDict) -> dict[str, Any]:
    """The keyword arguments of `SpeechEncoder`, but for `dtype` and `init`."""
    options = {key: config.model[key] for key in (*_FEATURES, *_SIZES, "dropout")}
    # So that a run which trained with the kernel still opens on a CPU.
    fused = config.train.fused_attention and jax.default_backend() == "gpu"
    return options | {"remat": config.train.remat, "fused": fused}


def room(filterbank: Filterbank, samples: int) -> tuple[int, int]:
    """The encoder frames of a row with room for `samples`, and the most samples that give them."""
    frames = even(filterbank.encoded(filterbank.frames(samples)))
    return frames, frames * filterbank.stride - 1


def even(count: int) -> int:
    """Even sizes suit the products of every back end."""
    return count + count % 2


def draw_chunks(options: ConfigDict, rng: np.random.Generator) -> tuple[int, int]:
    """A training row's chunk size, and the chunks that it sees to its left."""
    if rng.random() >= options.chunk_probability:
        return UNLIMITED, UNLIMITED
    size = rng.integers(options.min_chunk_size, options.max_chunk_size, endpoint=True)
    left = rng.integers(options.min_left_chunks, options.max_left_chunks, endpoint=True)
    return size, left if rng.random() < options.left_limit_probability else UNLIMITED


def check(config: ConfigDict) -> None:
    def require(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "model", names)

    require(checks.POSITIVE, "mels layers width heads ffn kernel")
    require(checks.ONE_OR_MORE, "window_ms hop_ms")
    require(checks.pair_of(checks.POSITIVE), "conv_channels")
    require(checks.BELOW_ONE, "dropout")
    require(checks.one_of("peak", "fixed"), "floor")
    require(checks.one_of("utterance", "fixed"), "normalisation")
    require(checks.Rule("4 or 8", (4, 8).__contains__), "subsampling")
    require(checks.one_of("relative", "rotary"), "positions")
    if config.model.positions == "rotary":
        twice = 2 * config.model.heads
        require(checks.Rule(f"a multiple of {twice} to rotate", lambda n: not n % twice), "width")
    check_sizes(*(config.model[key] for key in ("mels", "width", "heads", "kernel")))
    if "chunk_probability" in config.model:
        require(checks.POSITIVE, "min_chunk_size")
        require(checks.NOT_NEGATIVE, "min_left_chunks")
        require(checks.SHARE, "chunk_probability left_limit_probability")
        require(checks.at_least(config, "model.min_chunk_size"), "max_chunk_size")
        require(checks.at_least(config, "model.min_left_chunks"), "max_left_chunks")
