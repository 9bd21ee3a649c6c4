"""Self-supervised pretraining with BEST-RQ."""

import math
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.audio.features import length_mask
from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.models.bestrq import BestRQ, Mask
from bestrq_jax.models.conformer import UNLIMITED, Chunks
from bestrq_jax.models.encoder import encoder_frames, make_filterbank
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.models.hashing import chance, random_normal
from bestrq_jax.models.primitives import argmax, cross_entropy
from bestrq_jax.tasks import checks, feature_statistics
from bestrq_jax.tasks.protocol import Metric, Seeds

_FEATURES = ("mels", "window_ms", "hop_ms", "floor")
_SIZES = ("conv_channels", "layers", "width", "heads", "ffn", "kernel", "codes", "code_size")
_COLLAPSED_SHARE = 0.5


class Pretraining:
    splits_long_audio = True
    architecture: tuple[str, ...] = tuple(
        f"model.{key}" for key in (*_FEATURES, "normalisation", *_SIZES)
    )
    adaptable: tuple[str, ...] = ("model.floor", "model.normalisation")

    def __init__(self, config: ConfigDict) -> None:
        _check(config)
        self.options = config.model
        self.remat = config.train.remat
        self.channel = config.data.channel
        self.filterbank = make_filterbank(**{key: config.model[key] for key in _FEATURES})

    def prepare(self, train: Corpus, assets: Path) -> None:
        feature_statistics.write(assets, train, self.filterbank, self.channel)

    def start(self, model: BestRQ, assets: Path) -> None:
        # Statistics that came with the weights stay: the weights may depend on them.
        if not model.encoder.normaliser.frames[...]:
            model.encoder.normaliser.store(feature_statistics.read(assets))

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> BestRQ:
        keys = (*_FEATURES, *_SIZES, "normalisation", "dropout")
        options = {key: self.options[key] for key in keys}
        return BestRQ(**options, remat=self.remat, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        # Even sizes suit the products of every back end.
        frames = _even(encoder_frames(self.filterbank.frames(samples)))
        slots = _even(math.floor(self.options.mask_share * frames) + 1)
        counts = ("samples", "masked", "chunk_size", "left_chunks")
        return {
            "audio": np.zeros(frames * SUBSAMPLING * self.filterbank.hop - 1, np.float32),
            "positions": np.zeros(slots, np.int32),
            "noise_seed": np.zeros((), np.uint32),
            **{name: np.zeros((), np.int32) for name in counts},
        }

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        return self.example(utterance.read(self.channel), rng, training)

    def example(
        self, audio: np.ndarray, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        frames = encoder_frames(self.filterbank.frames(len(audio)))
        # Rounding at random keeps the expected share exact, even for the shortest clips.
        masked = max(1, math.floor(self.options.mask_share * frames + rng.random()))
        row = {
            "audio": audio,
            "samples": len(audio),
            "positions": np.sort(rng.choice(frames, masked, replace=False)),
            "masked": masked,
            "noise_seed": rng.integers(2**32),
        }
        row["chunk_size"], row["left_chunks"] = self._draw_chunks(rng, training)
        return {name: np.asarray(value) for name, value in row.items()}

    def _draw_chunks(self, rng: np.random.Generator, training: bool) -> tuple[int, int]:
        options = self.options
        if not training and options.chunk_probability > 0:
            return options.valid_chunk_size, options.valid_left_chunks
        if rng.random() >= options.chunk_probability:
            return UNLIMITED, UNLIMITED
        size = rng.integers(options.min_chunk_size, options.max_chunk_size, endpoint=True)
        left = rng.integers(options.min_left_chunks, options.max_left_chunks, endpoint=True)
        return size, left if rng.random() < options.left_limit_probability else UNLIMITED

    def loss(
        self, model: BestRQ, batch: Mapping[str, Array], seeds: Seeds | None
    ) -> dict[str, Metric]:
        options = self.options
        features, frames = model.features(batch["audio"], batch["samples"])
        noise = jax.vmap(lambda seed: random_normal(seed, features.shape[1:]))(batch["noise_seed"])
        mask = Mask(batch["positions"], batch["masked"], options.mask_noise * noise)
        chunks = seed = skipped = None
        if options.chunk_probability > 0:
            chunks = Chunks(batch["chunk_size"], batch["left_chunks"])
        if seeds is not None:
            seed = seeds.call
            if options.layer_drop > 0:
                skipped = chance(seeds.update, options.layer_drop, (options.layers,))
        logits, targets = model(features, frames, mask, chunks=chunks, seed=seed, skipped=skipped)

        used = length_mask(mask.used, targets.shape[1]).astype(jnp.float32)
        weight = used.sum()
        metrics = {"loss": Metric((cross_entropy(logits, targets) * used).sum(), weight)}
        if seeds is None:
            predicted = argmax(logits)
            metrics["accuracy"] = Metric(((predicted == targets) * used).sum(), weight)
            for name, codes in (("targets", targets), ("predictions", predicted)):
                metrics[name] = Metric(jnp.zeros(options.codes).at[codes].add(used), weight)
        return metrics

    def score(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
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


def _check(config: ConfigDict) -> None:
    def require(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "model", names)

    require(checks.POSITIVE, "mels layers width heads ffn kernel codes code_size mask_share")
    require(checks.POSITIVE, "min_chunk_size valid_chunk_size")
    require(checks.Rule("1 or more", lambda ms: ms >= 1), "window_ms hop_ms")
    require(checks.pair_of(checks.POSITIVE), "conv_channels")
    require(checks.NOT_NEGATIVE, "mask_noise min_left_chunks valid_left_chunks")
    require(checks.SHARE, "chunk_probability left_limit_probability")
    require(checks.BELOW_ONE, "dropout layer_drop mask_share")
    require(checks.at_least(config, "model.min_chunk_size"), "max_chunk_size")
    require(checks.at_least(config, "model.min_left_chunks"), "max_left_chunks")
    require(checks.one_of("peak", "fixed"), "floor")
    require(checks.one_of("utterance", "fixed"), "normalisation")


def _even(count: int) -> int:
    return count + count % 2


def _entropy(shares: np.ndarray) -> float:
    shares = shares[shares > 0]
    return float((shares * np.log(1 / shares)).sum())
