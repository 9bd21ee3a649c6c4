"""The language model: each token of a sentence from those before it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.audio.features import length_mask
from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.console import progress, say
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.labels import TRANSCRIPT, cells
from bestrq_jax.data.selection import fit_durations
from bestrq_jax.data.text import SAMPLES_A_TOKEN, read_sentences
from bestrq_jax.data.tokenizer import load_tokenizer, normalise
from bestrq_jax.decoding.scorers import END
from bestrq_jax.errors import UserError
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import cross_entropy
from bestrq_jax.models.rnn_lm import SIZES, LanguageModel
from bestrq_jax.tasks import checks, vocabulary
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds
from bestrq_jax.tasks.recognition import Recognition
from bestrq_jax.torch_compat.lm import LMConverter

_TOKEN_SECONDS = SAMPLES_A_TOKEN / SAMPLE_RATE
_MOST_TOKENS = 4096


class LanguageModelling(Recognition):
    best_by = "loss"
    splits_long_audio = True
    architecture = tuple(f"model.{key}" for key in SIZES)
    converter = LMConverter()

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        super().__init__(config, assets)
        _check(config)
        if config.train.tokens_per_device:
            config.train.seconds_per_device = config.train.tokens_per_device * _TOKEN_SECONDS

    def begin(self, parent: Path | None) -> None:
        config = self.config
        if given := config.tokenizer or parent:
            tokenizer = load_tokenizer(Path(given).expanduser())
        else:
            texts = read_sentences(config.data.train, config.data.splits)
            tokenizer = vocabulary.learn(config, texts)
        self.store_tokenizer(tokenizer)

    def admit(self, corpus: Corpus) -> Corpus:
        """Gives each sentence its length: its tokens and its end."""
        counts, characters = np.zeros(len(corpus), np.int64), set[str]()
        where = str(corpus.origins[0].location) if len(corpus.origins) == 1 else "the text"
        with progress("counting tokens", len(corpus)) as advance:
            for row, text in enumerate(cells(corpus, TRANSCRIPT)):
                characters.update(normalise(text))
                counts[row] = len(self.tokens(text))
                advance()
        if all(each == " " or not self.tokenizer.decode(self.tokens(each)) for each in characters):
            raise UserError(f"the tokenizer can spell nothing in {where}. Give another tokenizer.")
        vocabulary.warn_of_unknown(self.tokenizer, characters, where)
        most = self.config.data.max_tokens
        corpus, report = fit_durations(
            replace(corpus, samples=(counts + 1) * SAMPLES_A_TOKEN),
            min_seconds=0,
            max_seconds=most * _TOKEN_SECONDS,
            split_long=True,
        )
        if report.split:
            say(f"Split {report.split:,} sentences over {most:,} tokens into parts.")
        return corpus

    def split(self, corpora: Corpora) -> Corpora:
        if "valid" not in corpora and len(corpora["train"]) < 2:
            raise UserError("data.train has one sentence, so none can be held out. Add text.")
        return super().split(corpora)

    def renewed(self, parent: Path) -> tuple[str, ...]:
        return () if self.same_tokens(parent) else ("embedding", "head.")

    def use(self, corpora: Corpora) -> list[str]:
        return [f"tokens:   {self.tokenizer.size:,} in the vocabulary"]

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> LanguageModel:
        options = {key: self.config.model[key] for key in (*SIZES, "dropout")}
        init = Initialiser(jax.random.bits(rngs.params()))
        return LanguageModel(vocabulary=self.tokenizer.size, **options, dtype=dtype, init=init)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        room = -(-samples // SAMPLES_A_TOKEN)
        counts = {name: np.zeros((), np.int32) for name in ("length", "ends")}
        return counts | {"tokens": np.zeros(room + 1, np.int32)}

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        tokens = [END, *self.tokens(utterance.labels[TRANSCRIPT]), END]
        first = utterance.start // SAMPLES_A_TOKEN
        last = (utterance.start + utterance.samples) // SAMPLES_A_TOKEN
        row = {"tokens": tokens[first : last + 1], "length": last - first, "ends": utterance.to_end}
        return {name: np.array(value, np.int32) for name, value in row.items()}

    def loss(self, model: LanguageModel, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        tokens = batch["tokens"]
        logits = model(tokens[:, :-1], seed=seeds.call if seeds else None)
        real = length_mask(batch["length"], logits.shape[1])
        losses = jnp.where(real, cross_entropy(logits, tokens[:, 1:]), 0)
        return {
            "loss": Metric(losses.sum(), real.sum(dtype=jnp.float32)),
            "sentences": Metric(batch["ends"].sum(dtype=jnp.float32), jnp.ones(())),
        }

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        loss = super().score(metrics, [])["loss"]
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss))
        counts = {"sentences": metrics["sentences"].total, "tokens": metrics["loss"].weight}
        return {"loss": loss, "perplexity": perplexity} | {k: int(v) for k, v in counts.items()}


def _check(config: ConfigDict) -> None:
    vocabulary.check(config)
    checks.require(config, checks.POSITIVE, "model", "embedding layers width")
    checks.require(config, checks.NOT_NEGATIVE, "model", "dense_width")
    checks.require(config, checks.BELOW_ONE, "model", "dropout")
    checks.require(config, checks.POSITIVE, "train", "tokens_per_device")
    within = checks.Rule(f"from 2 to {_MOST_TOKENS}", lambda count: 2 <= count <= _MOST_TOKENS)
    checks.require(config, within, "data", "max_tokens")
    for key in ("data.noise", "data.rir", "train.seconds_per_update"):
        if config[key] is not None:
            raise UserError(f"{key} is about audio, and a language model reads text. Drop it.")
