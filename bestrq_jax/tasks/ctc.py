"""Fine-tuning the encoder into a recogniser, with CTC."""

import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.data import tokenizer as tokenizers
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.files import atomic
from bestrq_jax.data.labels import TRANSCRIPT, cells, keep
from bestrq_jax.decoding.ctc import frames_needed, greedy
from bestrq_jax.decoding.ctc_beam import BeamSearch
from bestrq_jax.errors import UserError
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.ctc import CTCModel, ctc_loss
from bestrq_jax.models.hashing import fold
from bestrq_jax.models.primitives import argmax
from bestrq_jax.tasks import checks, encoders
from bestrq_jax.tasks.on_features import OnFeatures
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds
from bestrq_jax.tasks.recognition import Recognition, case_of
from bestrq_jax.torch_compat.ctc import CTCConverter

_CHUNKED_SHARE = 0.6
_NGRAM_BEAM = 200


class CTC(Recognition, OnFeatures):
    architecture = (*encoders.KEYS, "model.head_layers", "model.head_width")
    encoder_keys, adaptable = encoders.KEYS, encoders.ADAPTABLE
    interface = "bestrq_jax.inference.ctc:CTCRecogniser"
    converter = CTCConverter()

    def settle(self, config: ConfigDict) -> None:
        options = config.model
        if options.chunk_probability is None:
            causal = options.floor == options.normalisation == "fixed"
            options.chunk_probability = _CHUNKED_SHARE * causal
        if options.freeze == "auto":
            options.freeze = "front_end" if config.init_from else "nothing"
        _check(config)
        self.frozen = encoders.FROZEN[options.freeze]

    @cached_property
    def search(self) -> BeamSearch | None:
        """None for greedy decoding."""
        decode, ngram = self.config.decode, self.config.decode.ngram
        if ngram and "ngram" not in self.adjusted:
            ngram = self._stored_ngram
        if decode.beam == 1 and not ngram:
            return None
        return BeamSearch(
            self.tokenizer,
            beam=_NGRAM_BEAM if decode.beam == 1 else decode.beam,
            beam_prune=decode.beam_prune,
            token_prune=decode.token_prune,
            ngram=ngram,
            alpha=decode.lm_weight,
            beta=decode.word_bonus,
        )

    @property
    def _stored_ngram(self) -> Path:
        return self.assets / "ngram"

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        train, config = corpora["train"], self.config
        self.store_tokenizer(self._choose_tokenizer(train, parent))
        if config.decode.ngram:
            with atomic(self._stored_ngram) as partial:
                shutil.copyfile(Path(config.decode.ngram).expanduser(), partial)
        # Built now, so that a bad n-gram model does not wait for the test.
        _ = self.search
        needed = np.array([frames_needed(self.tokens(text)) for text in cells(train, TRANSCRIPT)])
        fits = (needed > 0) & (
            needed <= self.filterbank.encoded(self.filterbank.frames(train.samples))
        )
        if not fits.any():
            raise UserError(
                "every transcript has more tokens than its audio has encoder frames, or none that"
                " the tokenizer knows. Check the manifest, or set model.tokens=unigram."
            )
        train = keep(train, fits, "whose transcript is too long for the audio, or has no token")
        self.gather_statistics(train)
        return corpora | {"train": train}

    def _choose_tokenizer(self, train: Corpus, parent: Path | None) -> tokenizers.Tokenizer:
        if self.config.tokenizer:
            return tokenizers.load_tokenizer(self.config.tokenizer)
        if parent:
            old = tokenizers.load_tokenizer(parent)
            if all(map(old.covers, map(case_of(old), cells(train, TRANSCRIPT)))):
                return old
        texts, kind = cells(train, TRANSCRIPT), self.options.tokens
        if kind == "characters":
            return tokenizers.characters(texts)
        size = self.options.vocabulary
        return tokenizers.train_sentencepiece(texts, size=size, kind=kind, at_most=True)

    def renewed(self, parent: Path) -> tuple[str, ...]:
        return () if self.same_tokens(parent) else ("head.output.",)

    def use(self, corpora: Corpora) -> list[str]:
        return [f"tokens:   {self.tokenizer.size:,}", *super().use(corpora)]

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> CTCModel:
        head = {key: self.options[f"head_{key}"] for key in ("layers", "width", "dropout")}
        head |= {"tokens": self.tokenizer.size, "blank_share": self.options.blank_share}
        return CTCModel(encoder=encoders.options_of(self.config), head=head, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        frames, room = self.room(samples)
        counts = {name: np.zeros((), np.int32) for name in ("length", "chunk_size", "left_chunks")}
        return self.augmenter.blank(room) | counts | {"tokens": np.zeros(frames, np.int32)}

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        row: dict[str, Any] = self.augmenter.load(utterance, rng, training)
        tokens = self.tokens(utterance.labels[TRANSCRIPT])
        # More tokens than frames are impossible, and their length is enough to show it.
        frames = self.filterbank.encoded(
            self.filterbank.frames(self.augmenter.room(utterance.samples))
        )
        row |= {"tokens": np.array(tokens[:frames], np.int32), "length": len(tokens)}
        row["chunk_size"], row["left_chunks"] = encoders.draw_chunks(self.options, rng)
        return {name: np.asarray(value) for name, value in row.items()}

    def loss(self, model: CTCModel, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self._forward(model, batch, seeds)[0]

    def predict(self, model: CTCModel, batch: Batch, final: bool) -> tuple[dict[str, Metric], Any]:
        metrics, log_probs, frames = self._forward(model, batch, None)
        return metrics, (log_probs if final and self.search else argmax(log_probs), frames)

    def _forward(
        self, model: CTCModel, batch: Batch, seeds: Seeds | None
    ) -> tuple[dict[str, Metric], Array, Array]:
        training, augmenter = seeds is not None, self.augmenter
        seed = seeds.call if seeds else None

        def rows(name: str) -> Array:
            return augmenter.repeat(batch[name], training)

        features, frames = model.encoder.features(*augmenter.waveforms(batch, training))
        features = augmenter.features(features, frames, batch, training)
        chunked = training and self.options.chunk_probability > 0
        chunks = Chunks(rows("chunk_size"), rows("left_chunks")) if chunked else None
        encoded = model.encoder(features, frames, chunks=chunks, seed=fold(seed, 0))
        log_probs, frames = model.head(encoded, fold(seed, 1)), self.filterbank.encoded(frames)
        lengths = rows("length")
        losses, possible = ctc_loss(log_probs, frames, rows("tokens"), lengths)
        counted, real = possible.sum(dtype=jnp.float32), (lengths > 0).sum(dtype=jnp.float32)
        metrics = {
            "loss": Metric((losses / jnp.maximum(lengths, 1)).sum(), counted),
            "too_long": Metric(real - counted, real),
        }
        return metrics, log_probs, frames

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        scores, frames = prediction
        search = self.search if final else None
        best = search.search(scores[:frames])[0] if search else greedy(scores[:frames])
        return self.record(utterance, best.tokens)

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        return super().score(metrics, records) | {"too_long": int(metrics["too_long"].total)}


def _check(config: ConfigDict) -> None:
    encoders.check(config)
    checks.require(config, checks.POSITIVE, "model", "head_layers head_width vocabulary")
    checks.require(config, checks.BELOW_ONE, "model", "head_dropout blank_share")
    checks.require(config, checks.one_of(*encoders.FROZEN, "auto"), "model", "freeze")
    checks.require(config, checks.one_of("characters", "unigram", "bpe"), "model", "tokens")
    checks.require(config, checks.POSITIVE, "decode", "beam")
