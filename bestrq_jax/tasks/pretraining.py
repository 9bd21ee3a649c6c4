"""Self-supervised pretraining with BEST-RQ."""

import math
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.models.bestrq import BestRQ, Mask
from bestrq_jax.models.code_loss import Codes
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.hashing import chance, random_normal
from bestrq_jax.tasks import checks, encoders
from bestrq_jax.tasks.on_features import OnFeatures
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds
from bestrq_jax.torch_compat.bestrq import BestRQConverter

_COLLAPSED_SHARE = 0.5
_CODE_SIZES = ("codebooks", "codes", "code_size")


class Pretraining(OnFeatures):
    splits_long_audio = True
    architecture = (*encoders.KEYS, *(f"model.{key}" for key in _CODE_SIZES))
    encoder_keys, adaptable = encoders.KEYS, encoders.ADAPTABLE
    interface = "bestrq_jax.inference.model:Model"
    converter = BestRQConverter()

    def settle(self, config: ConfigDict) -> None:
        _check(config)

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        self.gather_statistics(corpora["train"])
        return corpora

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> BestRQ:
        codes = {key: self.options[key] for key in _CODE_SIZES}
        return BestRQ(**encoders.options_of(self.config), **codes, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        frames, room = self.room(samples)
        slots = encoders.even(math.floor(self.options.mask_share * frames) + 1)
        return self.augmenter.blank(room) | {
            "positions": np.zeros(slots, np.int32),
            "noise_seed": np.zeros((), np.uint32),
            **{name: np.zeros((), np.int32) for name in ("masked", "chunk_size", "left_chunks")},
        }

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        return self._masked(self.augmenter.load(utterance, rng, training), rng, training)

    def example(
        self, audio: np.ndarray, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        return self._masked(self.augmenter.example(audio, rng, training), rng, training)

    def _masked(
        self, row: dict[str, Any], rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        options = self.options
        frames = self.filterbank.encoded(self.filterbank.frames(int(row["samples"])))
        # Rounding at random keeps the expected share exact, even for the shortest clips.
        row["masked"] = max(1, math.floor(options.mask_share * frames + rng.random()))
        row["positions"] = draw_spans(rng, frames, row["masked"], options.mask_span)
        row["noise_seed"] = rng.integers(2**32)
        chunks = options.valid_chunk_size, options.valid_left_chunks
        if training or not options.chunk_probability:
            chunks = encoders.draw_chunks(options, rng)
        row["chunk_size"], row["left_chunks"] = chunks
        return {name: np.asarray(value) for name, value in row.items()}

    def loss(self, model: BestRQ, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self.forward(model, batch, seeds)[0]

    def forward(
        self, model: BestRQ, batch: Batch, seeds: Seeds | None
    ) -> tuple[dict[str, Metric], Array, Codes]:
        """The metrics, the features that the targets came from, and the codes of all slots."""
        options, training = self.options, seeds is not None
        features, frames = model.features(*self.augmenter.waveforms(batch, training))
        clean = features = self.augmenter.features(features, frames, batch, training)
        if training and options.clean_targets:
            clean, _ = model.features(batch["audio"], batch["samples"])
        noise = jax.vmap(lambda seed: random_normal(seed, features.shape[1:]))(batch["noise_seed"])
        mask = Mask(batch["positions"], batch["masked"], options.mask_noise * noise)
        chunks = seed = skipped = None
        if options.chunk_probability > 0:
            chunks = Chunks(batch["chunk_size"], batch["left_chunks"])
        if seeds is not None:
            seed = seeds.call
            if options.layer_drop > 0:
                skipped = chance(seeds.update, options.layer_drop, (options.layers,))
        encoded = model(features, frames, mask, chunks=chunks, seed=seed, skipped=skipped)
        # Validation leaves the KL term out, so that its loss compares with `target_entropy`.
        kl = {key: options[key] for key in ("kl_weight", "kl_temperature") if training}
        total, codes = model.loss(encoded, clean, mask, **kl)

        used = mask.in_use.ravel().astype(jnp.float32)
        weight = used.sum()
        metrics = {"loss": Metric(total, weight)}
        if not training:
            right = (codes.predictions == codes.targets).mean(0)
            metrics["accuracy"] = Metric((right * used).sum(), weight)
            count = jax.vmap(lambda row: jnp.zeros(options.codes).at[row].add(used))
            metrics |= {name: Metric(count(each), weight) for name, each in codes._asdict().items()}
        return metrics, clean, codes

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        means = {name: metric.total / metric.weight for name, metric in metrics.items()}
        means = {"loss": means["loss"]} | means
        targets, predictions = means.pop("targets", None), means.pop("predictions", None)
        scores = {name: float(mean) for name, mean in means.items()}
        if targets is not None and predictions is not None:
            scores["target_entropy"] = _entropy(targets)
            scores["code_perplexity"] = math.exp(_entropy(targets))
            scores["prediction_perplexity"] = math.exp(_entropy(predictions))
            if targets.max() > _COLLAPSED_SHARE and metrics["targets"].weight >= 20:
                warn(
                    f"the targets have collapsed: one code is {targets.max():.0%} of them, so a low"
                    " loss means little. If the audio is mostly silence, run `bestrq cut` on it."
                )
        return scores


def draw_spans(rng: np.random.Generator, frames: int, masked: int, span: int) -> np.ndarray:
    """Exactly `masked` positions, in runs of `span` that may touch. One run may be shorter."""
    lengths = np.diff([*range(0, masked, span), masked])
    # Each run is one item in a row of the runs and the frames left open.
    places = np.sort(rng.choice(frames - masked + len(lengths), len(lengths), replace=False))
    if masked % span:
        rng.shuffle(lengths)
    return np.repeat(places - np.arange(len(lengths)), lengths) + np.arange(masked)


def _check(config: ConfigDict) -> None:
    encoders.check(config)
    checks.require(config, checks.POSITIVE, "model", "codebooks kl_temperature mask_span")
    if config.model.clean_targets:
        still = checks.Rule("false with model.clean_targets, as it moves frames", operator.not_)
        checks.require(config, still, "augment", "time_shift time_warp")
    checks.require(config, checks.POSITIVE, "model", "codes code_size mask_share valid_chunk_size")
    checks.require(config, checks.NOT_NEGATIVE, "model", "kl_weight mask_noise valid_left_chunks")
    checks.require(config, checks.BELOW_ONE, "model", "layer_drop mask_share")
    one_copy = checks.Rule("false in pretraining; set augment.probability", operator.not_)
    checks.require(config, one_copy, "augment", "keep_originals")


def _entropy(shares: np.ndarray) -> float:
    """As a mean over codebooks."""
    return float((shares * np.log(1 / np.where(shares > 0, shares, 1))).sum(-1).mean())
