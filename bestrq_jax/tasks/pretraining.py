"""Self-supervised pretraining with BEST-RQ."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.audio.features import length_mask
from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.models.bestrq import BestRQ, Mask
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.encoder import encoder_frames
from bestrq_jax.models.hashing import chance, random_normal
from bestrq_jax.models.primitives import argmax, cross_entropy
from bestrq_jax.tasks import checks, encoders, feature_statistics
from bestrq_jax.tasks.augmenting import Augmenter
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds, Task
from bestrq_jax.torch_compat.bestrq import BestRQConverter

_COLLAPSED_SHARE = 0.5


class Pretraining(Task):
    splits_long_audio = True
    architecture = (*encoders.KEYS, "model.codes", "model.code_size")
    encoder_keys, adaptable = encoders.KEYS, encoders.ADAPTABLE
    interface = "bestrq_jax.inference.model:Model"
    converter = BestRQConverter()

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        super().__init__(config, assets)
        _check(config)
        self.options = config.model
        self.filterbank = encoders.filterbank_of(config)
        self.augmenter = Augmenter(config)

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        channel = self.config.data.channel
        feature_statistics.write(self.assets, corpora["train"], self.filterbank, channel)
        return corpora

    def use(self, corpora: Corpora) -> list[str]:
        self.augmenter.use(corpora)
        return self.augmenter.notes()

    def start(self, model: BestRQ) -> None:
        feature_statistics.install(self.assets, model.encoder.normaliser)

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> BestRQ:
        codes = {key: self.options[key] for key in ("codes", "code_size")}
        return BestRQ(**encoders.options_of(self.config), **codes, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        frames, room = encoders.room(self.filterbank, self.augmenter.room(samples))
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
        frames = encoder_frames(self.filterbank.frames(int(row["samples"])))
        # Rounding at random keeps the expected share exact, even for the shortest clips.
        row["masked"] = max(1, math.floor(options.mask_share * frames + rng.random()))
        row["positions"] = np.sort(rng.choice(frames, row["masked"], replace=False))
        row["noise_seed"] = rng.integers(2**32)
        chunks = options.valid_chunk_size, options.valid_left_chunks
        if training or not options.chunk_probability:
            chunks = encoders.draw_chunks(options, rng)
        row["chunk_size"], row["left_chunks"] = chunks
        return {name: np.asarray(value) for name, value in row.items()}

    def loss(self, model: BestRQ, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        options, training = self.options, seeds is not None
        features, frames = model.features(*self.augmenter.waveforms(batch, training))
        features = self.augmenter.features(features, frames, batch, training)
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


def _check(config: ConfigDict) -> None:
    encoders.check(config)
    checks.require(config, checks.POSITIVE, "model", "codes code_size mask_share valid_chunk_size")
    checks.require(config, checks.NOT_NEGATIVE, "model", "mask_noise valid_left_chunks")
    checks.require(config, checks.BELOW_ONE, "model", "layer_drop mask_share")
    one_copy = checks.Rule("false in pretraining; set augment.probability", lambda keep: not keep)
    checks.require(config, one_copy, "augment", "keep_originals")


def _entropy(shares: np.ndarray) -> float:
    shares = shares[shares > 0]
    return float((shares * np.log(1 / shares)).sum())
