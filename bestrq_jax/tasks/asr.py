"""Sequence-to-sequence recognition: an attention decoder, trained jointly with CTC."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.audio.features import length_mask
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.labels import TRANSCRIPT, cells, keep
from bestrq_jax.data.tokenizer import load_tokenizer, normalise
from bestrq_jax.decoding.scorers import END
from bestrq_jax.errors import UserError
from bestrq_jax.models import rnn_lm
from bestrq_jax.models.ctc import ctc_loss
from bestrq_jax.models.primitives import argmax
from bestrq_jax.models.seq2seq import Seq2Seq
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks import asr_lengths, asr_options, encoders, vocabulary
from bestrq_jax.tasks.asr_lm import Borrowed
from bestrq_jax.tasks.on_features import OnFeatures
from bestrq_jax.tasks.protocol import (
    RECURRENT_CPU_SECONDS,
    SHARED,
    Batch,
    Corpora,
    Metric,
    OpenRun,
    Record,
    Seeds,
)
from bestrq_jax.tasks.recognition import Recognition
from bestrq_jax.torch_compat.asr import ASRConverter
from bestrq_jax.torch_compat.lm import STORED, stored_weights


class ASR(Recognition, OnFeatures):
    architecture, encoder_keys = asr_options.KEYS, asr_options.ENCODER_KEYS
    anneal_by = "wer"
    interface = "bestrq_jax.inference.asr:AttentionRecogniser"
    converter = ASRConverter()

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        super().__init__(config, assets)
        self.most_tokens: Sequence[tuple[int, int]] = ()
        """`asr_lengths` of the data, where that is known beforehand."""
        self._borrowed: Borrowed | None = None
        self._other_lm: str | Path | None = None
        self._lm: Weights | None = None
        self._learns_tokens = True

    def settle(self, config: ConfigDict) -> None:
        asr_options.settle(config)
        if config.model.encoder == "crdnn":
            self.cpu_seconds = RECURRENT_CPU_SECONDS
        # Only weights that were learned elsewhere are worth freezing.
        self.frozen = encoders.FROZEN[config.model.freeze] if config.init_from else ()

    def adjust(self, settings: Mapping[str, Any]) -> Self:
        """Also takes `lm`, a run whose language model takes the place of this run's own."""
        settings = {"lm": None, **settings}
        if (other := settings.pop("lm")) is None:
            return super().adjust(settings)
        task = super().adjust({"beam": self.config.decode.beam} | settings)
        task._other_lm = other
        return task

    def borrow(self, open_run: OpenRun) -> None:
        self._borrowed = Borrowed.of(open_run(self.config.lm))

    def shared(self, open_run: OpenRun) -> Weights:
        """The language model's weights, if the search uses one."""
        if self._lm is None and self._other_lm is not None:
            other = Borrowed.of(open_run(self._other_lm))
            other.require(self.tokenizer, self.assets.parent)
            self._lm = other.weights
        if not self.config.decode.lm_weight:
            return {}
        if self._lm is None:
            self._lm = stored_weights(self.assets)
        if not self._lm and "lm_weight" in self.adjusted:
            raise UserError(f"{self.assets.parent} has no language model to weigh. Give --lm RUN.")
        return self._lm

    def begin(self, parent: Path | None) -> None:
        lm, self._borrowed = self._borrowed, None
        (self.assets / STORED).unlink(missing_ok=True)
        if source := self.config.tokenizer or (parent and parent.parent) or (lm and lm.path):
            self.store_tokenizer(load_tokenizer(Path(source).expanduser()))
            self._learns_tokens = False
        if lm:
            lm.require(self.tokenizer, source)
            lm.store(self.assets)

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        train = corpora["train"]
        if self._learns_tokens:
            self.store_tokenizer(vocabulary.learn(self.config, cells(train, TRANSCRIPT)))
        characters = {each for text in cells(train, TRANSCRIPT) for each in normalise(text)}
        vocabulary.warn_of_unknown(self.tokenizer, characters, "data.train")
        counts = self._count_tokens(train)
        # A search takes one step for each frame, and the last ends the sentence.
        fits = (counts > 0) & (
            counts < self.filterbank.frames(train.samples) // self.filterbank.subsampling
        )
        if not fits.any():
            raise UserError(
                "every transcript has more tokens than its audio has encoder frames, or none that"
                " the tokenizer knows. Check the manifest, or give another tokenizer."
            )
        train = keep(train, fits, "whose transcript is too long for the audio, or has no token")
        held_out = [corpora[split] for split in ("valid", "test") if split in corpora]
        asr_lengths.write(
            self.assets,
            np.concatenate([corpus.samples for corpus in (train, *held_out)]),
            np.concatenate([counts[fits], *map(self._count_tokens, held_out)]),
            train.samples.max(),
        )
        self.gather_statistics(train)
        return corpora | {"train": train}

    def _count_tokens(self, corpus: Corpus) -> np.ndarray:
        return np.array([len(self.tokens(text)) for text in cells(corpus, TRANSCRIPT)])

    def renewed(self, parent: Path) -> tuple[str, ...]:
        return () if self.same_tokens(parent) else ("embedding", "ctc_head.", "head.")

    def use(self, corpora: Corpora) -> list[str]:
        self.most_tokens = asr_lengths.read(self.assets)
        lm = "with the run's copy of its" if (self.assets / STORED).exists() else "without a"
        return [
            f"tokens:   {self.tokenizer.size:,}; the full search is {lm} language model",
            *super().use(corpora),
        ]

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> Seq2Seq:
        return asr_options.build(self.config, self.tokenizer.size, rngs, dtype)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        frames, room = self.room(samples)
        most = max((count for start, count in self.most_tokens if start <= samples), default=frames)
        tokens = np.zeros(encoders.even(min(most, frames) + 1), np.int32)
        return self.augmenter.blank(room) | {"tokens": tokens, "length": np.zeros((), np.int32)}

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        # Only evaluation has transcripts that are longer. Its error rates count all of them.
        frames, _ = encoders.room(self.filterbank, utterance.samples)
        tokens = self.tokens(utterance.labels[TRANSCRIPT])[:frames]
        row = {"tokens": np.array(tokens, np.int32), "length": np.array(len(tokens))}
        return self.augmenter.load(utterance, rng, training) | row

    def loss(self, model: Seq2Seq, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self._forward(model, batch, seeds)[0]

    def predict(self, model: Seq2Seq, batch: Batch, final: bool) -> tuple[dict[str, Metric], Any]:
        metrics, encoded, frames = self._forward(model, batch, None)
        lm = rnn_lm.from_weights(batch.get(SHARED), model.decoder.dtype)
        best = model.search(encoded, frames, asr_options.search_of(self.config, final=final), lm)
        return metrics, (best.tokens[:, 0], best.lengths[:, 0], best.ended[:, 0])

    def _forward(
        self, model: Seq2Seq, batch: Batch, seeds: Seeds | None
    ) -> tuple[dict[str, Metric], Array, Array]:
        training, augmenter, options = seeds is not None, self.augmenter, self.config.model
        seed = seeds.call if seeds else None
        audio, samples = augmenter.waveforms(batch, training)
        features, frames = model.encoder.features(audio, samples)
        features = augmenter.features(features, frames, batch, training)
        encoded, frames = model.encode(features, jnp.where(samples > 0, frames, 0), seed=seed)

        # The padding after a row's tokens begins with its `END`.
        targets, lengths = (augmenter.repeat(batch[key], training) for key in ("tokens", "length"))
        inputs = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=END)
        log_probs = model.log_probs(encoded, frames, inputs, seed=seed)
        real = length_mask(jnp.where(samples > 0, lengths + 1, 0), targets.shape[1])
        chosen = jnp.where(targets[..., None] == jnp.arange(log_probs.shape[-1]), log_probs, 0)
        smoothing = options.label_smoothing
        losses = (smoothing - 1) * chosen.sum(-1) - smoothing * log_probs.mean(-1)
        total, count = jnp.where(real, losses, 0).sum(), real.sum(dtype=jnp.float32)
        right = (real & (argmax(log_probs) == targets)).sum(dtype=jnp.float32)
        metrics = {"accuracy": Metric(right, count)}
        if options.ctc_weight and options.ctc_epochs:
            losses, possible = ctc_loss(model.ctc_logits(encoded), frames, targets[:, :-1], lengths)
            counted = jnp.where(possible, lengths, 0).sum(dtype=jnp.float32)
            metrics["ctc_loss"] = Metric(losses.sum(), counted)
            if seeds:
                share = jnp.where(seeds.epoch < options.ctc_epochs, options.ctc_weight, 0)
                # As a mean over its own tokens, which lack the `END`s.
                scaled = (losses * (lengths + 1) / jnp.maximum(lengths, 1)).sum()
                total += share * (scaled - total)
        return metrics | {"loss": Metric(total, count)}, encoded, frames

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        tokens, length, ended = prediction
        return self.record(utterance, tokens[:length].tolist()) | {"finished": bool(ended)}

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        unfinished = {"unfinished": sum(not record["finished"] for record in records)}
        return super().score(metrics, records) | (unfinished if records else {})

    def explain(self, record: Record) -> str:
        return super().explain(record) + "The decoder never ended.\n" * (not record["finished"])
