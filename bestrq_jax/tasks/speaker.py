"""Classifying whole utterances: by speaker, or by any other column."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.console import say, some, warn
from bestrq_jax.data import classes
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.labels import labelled
from bestrq_jax.data.selection import crop
from bestrq_jax.errors import UserError
from bestrq_jax.models.primitives import argmax
from bestrq_jax.models.xvector import SpeakerModel
from bestrq_jax.tasks import encoders, speaker_options
from bestrq_jax.tasks.on_features import OnFeatures
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds
from bestrq_jax.tasks.speaker_scores import pack, score_records
from bestrq_jax.torch_compat.speaker import SpeakerConverter

_UNKNOWN = -1
_LIKELIEST = 5


class SpeakerID(OnFeatures):
    splits_long_audio = True
    architecture, encoder_keys = speaker_options.KEYS, speaker_options.ENCODER_KEYS
    best_by = "error"
    interface = "bestrq_jax.inference.speaker:SpeakerClassifier"
    converter = SpeakerConverter()

    def settle(self, config: ConfigDict) -> None:
        speaker_options.settle(config)
        self.column, self.frozen = config.data.label, encoders.FROZEN[config.model.freeze]

    @cached_property
    def classes(self) -> list[str]:
        return classes.load_classes(self.assets)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    def admit(self, corpus: Corpus) -> Corpus:
        splits = [name.strip(" /") for name in (self.config.data.splits or "").split(",")]
        return labelled(classes.with_folder_classes(corpus, self.column, splits), self.column)

    def split(self, corpora: Corpora) -> Corpora:
        if "valid" in corpora:
            return corpora
        names = ["train", "valid", "test"][: 2 if "test" in corpora else 3]
        parts, flattered = classes.split_classes(corpora["train"], self.column, len(names) - 1)
        if not len(parts[1]):
            raise UserError(
                f"no {self.column} has two utterances, so none can be held out. Check data.label,"
                " add audio, or give data.valid."
            )
        if flattered:
            say(
                f"{len(flattered):,} classes ({some(flattered, 3)}) have fewer than three"
                " recordings, so they are split by utterance. This flatters the error."
            )
        return corpora | {name: part for name, part in zip(names, parts, strict=True) if len(part)}

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        train = corpora["train"]
        names = classes.classes_of(train, self.column)
        if len(names) < 2:
            raise UserError(
                f'every training utterance has the {self.column} "{names[0]}". Give two classes or'
                " more: a folder with one subfolder for each, or a manifest."
            )
        if parent and sorted(inherited := classes.load_classes(parent)) == names:
            names = inherited
        classes.save_classes(self.assets, names)
        for split in sorted(corpora.keys() & {"valid", "test"}):
            if new := sorted(set(classes.classes_of(corpora[split], self.column)) - set(names)):
                warn(
                    f"data.{split} has the {self.column} {some(new, 10)}, which training"
                    " lacks. Those utterances count for the EER, but not for the error."
                )
        return corpora | {"train": crop(train, self.config.data.crop_seconds)}

    def renewed(self, parent: Path) -> tuple[str, ...]:
        return () if classes.load_classes(parent) == self.classes else ("classifier.output.",)

    def use(self, corpora: Corpora) -> list[str]:
        if self._indices.keys().isdisjoint(classes.classes_of(corpora["valid"], self.column)):
            self.best_by = self.anneal_by = "eer"
        longest = corpora["train"].samples.max() / SAMPLE_RATE
        return [
            f"classes:  {len(self.classes):,} of {self.column}; best by {self.best_by}",
            *speaker_options.keep_updates_whole(self.config.train, float(longest)),
            *super().use(corpora),
        ]

    def start(self, model: SpeakerModel) -> None:
        """An x-vector has no statistics, and a Conformer brings its own."""

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> SpeakerModel:
        options = speaker_options.of_model(self.config)
        options["classes"] = len(self.classes)
        return SpeakerModel(filterbank=self.filterbank, **options, dtype=dtype, rngs=rngs)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        _, room = self.room(samples)
        return self.augmenter.blank(room) | {"label": np.zeros((), np.int32)}

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        label = self._indices.get(utterance.labels[self.column], _UNKNOWN)
        return self.augmenter.load(utterance, rng, training) | {"label": np.array(label)}

    def loss(self, model: SpeakerModel, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self._forward(model, batch, seeds)[0]

    def predict(
        self, model: SpeakerModel, batch: Batch, final: bool
    ) -> tuple[dict[str, Metric], Any]:
        metrics, vectors, log_probs = self._forward(model, batch, None)
        return metrics, (vectors, *lax.top_k(log_probs, min(_LIKELIEST, len(self.classes))))

    def _forward(
        self, model: SpeakerModel, batch: Batch, seeds: Seeds | None
    ) -> tuple[dict[str, Metric], Array, Array]:
        training, augmenter = seeds is not None, self.augmenter
        audio, samples = augmenter.waveforms(batch, training)
        labels, real = augmenter.repeat(batch["label"], training), samples > 0
        features, frames = model.features(audio, samples)
        features = augmenter.features(features, frames, batch, training)
        seed = seeds.call if seeds and self.config.model.freeze != "encoder" else None
        vectors, log_probs = model(features, frames, real, training=training, seed=seed)
        known = real & (labels != _UNKNOWN)
        chosen = jnp.take_along_axis(log_probs, labels[:, None], axis=-1)[:, 0]
        # For a class that training lacks, the right answer is no preference.
        losses = -jnp.where(known, chosen, log_probs.mean(-1))
        wrong = known & (argmax(log_probs) != labels)
        metrics = {
            "loss": Metric(jnp.where(real, losses, 0).sum(), real.sum(dtype=jnp.float32)),
            "error": Metric(wrong.sum(dtype=jnp.float32), known.sum(dtype=jnp.float32)),
        }
        return metrics, vectors, log_probs

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        (vector, log_probs, indices), label = prediction, utterance.labels[self.column]
        names = [self.classes[index] for index in indices]
        return {
            "label": label,
            "known": label in self._indices,
            "window": utterance.window,
            "likeliest": dict(zip(names, np.exp(log_probs).tolist(), strict=True)),
            "vector": pack(vector),
        }

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        return super().score(metrics, records) | (score_records(records) if records else {})

    def explain(self, record: Record) -> str:
        guess, probability = next(iter(record["likeliest"].items()))
        return f"{record['id']}\t{record['label']}\t{guess}\t{probability:.4f}"
