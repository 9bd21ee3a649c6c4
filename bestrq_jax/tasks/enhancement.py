"""Taking noise out of speech, learned from mixtures made on the fly or from paired files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.audio import quality
from bestrq_jax.audio.stft import STFT, Audio
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.selection import crop
from bestrq_jax.errors import UserError
from bestrq_jax.models.enhancer import Enhancer, waveform_error
from bestrq_jax.models.hashing import Seed
from bestrq_jax.tasks import checks
from bestrq_jax.tasks.augmenting import OPERATIONS, Augmenter
from bestrq_jax.tasks.enhancement_pairs import clean_version, find_pairs, is_paired, may_hold_pairs
from bestrq_jax.tasks.protocol import (
    RECURRENT_CPU_SECONDS,
    Batch,
    Corpora,
    Metric,
    Record,
    Seeds,
    Task,
)
from bestrq_jax.torch_compat.enhancer import EnhancerConverter

_MEASURES = {"stoi": quality.stoi, "si_sdr": quality.si_sdr}
_SCORES = ("stoi", "stoi_noisy", "si_sdr", "si_sdr_noisy")
_CORRUPTIONS = ("reverb", "babble", "noise")
_SIZES = ("layers", "width", "projection")


class Enhancement(Task):
    splits_long_audio = evaluates_with_sounds = True
    architecture = tuple(f"model.{key}" for key in ("window_ms", "hop_ms", *_SIZES))
    best_by = "-stoi"
    cpu_seconds = RECURRENT_CPU_SECONDS
    interface = "bestrq_jax.inference.enhancement:SpeechEnhancer"
    converter = EnhancerConverter()

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        super().__init__(config, assets)
        self.stft = STFT.of(config.model.window_ms, config.model.hop_ms)
        _check(config, self.stft)
        # Every row of evaluation is mixed, so `load` applies the probability itself.
        always = ConfigDict(config.to_dict())
        always.augment.probability = 1.0
        self.augmenter = Augmenter(always)
        self._noisy_scores: dict[Utterance, Record] = {}
        # Before any scan, and by names alone, since a trained run must open without its data.
        if (train := config.data.train) and not (self.augmenter.active or may_hold_pairs(train)):
            raise _no_noise(train)

    def admit(self, corpus: Corpus) -> Corpus:
        corpus = find_pairs(corpus)
        if not self.augmenter.active and not (paired := is_paired(corpus)).all():
            raise _no_noise(corpus.origins[corpus.source[paired.argmin()]].location)
        return corpus

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        return corpora | {"train": crop(corpora["train"], self.config.data.crop_seconds)}

    def use(self, corpora: Corpora) -> list[str]:
        self.augmenter.use(corpora)
        paired = is_paired(corpora["train"])
        mixed = f"{(~paired).sum():,} mixed with {' and '.join(self.augmenter.active)}"
        kinds = [mixed] * (not paired.all())
        kinds += [f"{paired.sum():,} paired with clean files"] * bool(paired.any())
        return [f"inputs:   {', '.join(kinds)}"]

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> Enhancer:
        options = {key: self.config.model[key] for key in (*_SIZES, "dropout", "first_mask")}
        return Enhancer(stft=self.stft, **options, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        pair = {"clean": np.zeros(samples, np.float32), "paired": np.zeros((), bool)}
        return self.augmenter.blank(samples) | pair

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        options, channel = self.config.augment, self.config.data.channel
        gain = np.float32(10 ** (rng.uniform(*options.gain) / 20) if training else 1)
        clean = clean_version(utterance)
        mixed = not clean and (not training or rng.random() < options.probability)
        row = self.augmenter.example(gain * utterance.read(channel), rng, mixed, utterance)
        if clean:
            row |= {"clean": gain * clean.read(channel), "paired": np.array(True)}
        return row

    def loss(self, model: Enhancer, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self._forward(model, batch, seeds.call if seeds else None)[0]

    def predict(self, model: Enhancer, batch: Batch, final: bool) -> tuple[dict[str, Metric], Any]:
        return self._forward(model, batch, None)

    def _forward(
        self, model: Enhancer, batch: Batch, seed: Seed | None
    ) -> tuple[dict[str, Metric], tuple[Audio, Audio, Audio]]:
        samples, (noisy, speech) = batch["samples"], self.augmenter.corrupt(batch)
        clean = jnp.where(batch["paired"][:, None], batch["clean"], speech)
        # The compiler drops the resynthesis where nothing uses it.
        audio, features, _ = model.enhance(noisy, samples, seed)
        if self.config.model.loss == "features":
            loss = Metric(*model.feature_error(features, clean, samples))
        else:
            real = jnp.float32(samples > 0)
            loss = Metric((real * waveform_error(audio, clean, noisy)).sum(), real.sum())
        return {"loss": loss}, (clean, noisy, audio)

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        clean, noisy, enhanced = (audio[: utterance.samples] for audio in prediction)
        # An utterance's mixture is fixed, and STOI is most of validation's time.
        if utterance not in self._noisy_scores:
            scores = {f"{name}_noisy": measure(clean, noisy) for name, measure in _MEASURES.items()}
            self._noisy_scores[utterance] = scores
        scores = {name: measure(clean, enhanced) for name, measure in _MEASURES.items()}
        return scores | self._noisy_scores[utterance]

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        scores = super().score(metrics, records)
        if records:
            for name in _SCORES:
                values = [record[name] for record in records if record[name] is not None]
                scores[name] = sum(values) / (len(values) or np.nan)
            if unscored := sum(record["stoi"] is None for record in records):
                scores["without_stoi"] = unscored
        return scores

    def explain(self, record: Record) -> str:
        shown = {
            name: "none" if record[name] is None else f"{record[name]:.4f}" for name in _SCORES
        }
        return "\t".join([record["id"], *(f"{name} {value}" for name, value in shown.items())])


def _no_noise(source: str | Path) -> UserError:
    return UserError(
        f"there is no noise to mix into {source}, and it has no clean_wav column or clean twin"
        " folder.\nRun `bestrq download rirs-noises --out DIR`, and give"
        " DIR/RIRS_NOISES/pointsource_noises as --config.data.noise, or as evaluate's --noise."
    )


def _check(config: ConfigDict, stft: STFT) -> None:
    checks.require(config, checks.POSITIVE, "model", " ".join(_SIZES))
    checks.require(config, checks.BELOW_ONE, "model", "dropout")
    checks.require(config, checks.SHARE, "model", "first_mask")
    checks.require(config, checks.one_of("features", "waveform"), "model", "loss")
    checks.require(config, checks.CROP, "data", "crop_seconds")
    fraction = checks.Rule("above 0 and at most 1", lambda share: 0 < share <= 1)
    checks.require(config, fraction, "augment", "probability")
    gains = checks.Rule(
        "two numbers from -60 to 60, the lower first",
        lambda ends: len(ends) == 2 and -60 <= ends[0] <= ends[1] <= 60,
    )
    checks.require(config, gains, "augment", "gain")
    if stft.window % 2 or not 0 < 2 * stft.hop <= stft.window:
        raise UserError(
            f"model.window_ms and model.hop_ms give {stft.window} and {stft.hop} samples. The"
            " window must be even, and at least twice a hop of 1 or more."
        )
    for name in ("keep_originals", *OPERATIONS):
        if config.augment[name] and name not in _CORRUPTIONS:
            raise UserError(f"augment.{name} does not apply to enhancement. Set it to false.")
