"""The base of the tasks that `bestrq new-task` writes: all but the network and the labels."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.labels import labelled
from bestrq_jax.errors import UserError
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.under_head import StackedMels, UnderHead
from bestrq_jax.tasks import checks, encoders
from bestrq_jax.tasks.on_features import OnFeatures
from bestrq_jax.tasks.protocol import Batch, Corpora, Metric, Record, Seeds

_LEARNED = "labels.json"


class Supervised(OnFeatures):
    """A task gives `learn`, `target`, `blank_target`, `build_head`, `measure` and `answer`."""

    architecture = encoder_keys = ("model.encoder", *encoders.KEYS)
    interface = "bestrq_jax.inference.predictor:Predictor"

    def settle(self, config: ConfigDict) -> None:
        encoders.check(config)
        checks.require(config, checks.one_of("filterbank", "conformer"), "model", "encoder")
        checks.require(config, checks.one_of("nothing", "encoder"), "model", "freeze")
        self.frozen = encoders.FROZEN[config.model.freeze]

    @abstractmethod
    def learn(self, train: Iterable[Utterance]) -> Any:
        """What to know of the labels, as JSON can hold it. The run keeps it as `learned`."""

    @abstractmethod
    def target(self, utterance: Utterance) -> np.ndarray:
        """What the network should give. It is written over the start of a `blank_target`."""

    @abstractmethod
    def blank_target(self, frames: int) -> np.ndarray:
        """Zeros, with room for the target of any utterance of that many frames."""

    @abstractmethod
    def build_head(self, inputs: int, rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.Module:
        """Called with frames (rows, time, inputs), and which are real (rows, time, 1)."""

    @abstractmethod
    def measure(self, outputs: Array, frames: Array, targets: Array) -> dict[str, Array]:
        """One number a row for each metric. `loss` is minimised."""

    @abstractmethod
    def answer(self, output: np.ndarray, frames: int) -> Any:
        """The prediction, from one row of the outputs."""

    def label(self, utterance: Utterance) -> Any:
        """The right answer."""
        return utterance.labels[self.config.data.label].strip()

    def number(self, utterance: Utterance) -> float:
        """The cell of `data.label`, which must be a finite number."""
        column = self.config.data.label
        try:
            if math.isfinite(value := float(utterance.labels[column])):
                return value
        except ValueError:
            pass
        raise UserError(
            f'the {column} of {utterance.id} is "{utterance.labels[column]}", not a number such as'
            " 3.5. Correct or empty that cell, or give data.label another column."
        )

    def frames(self, utterance: Utterance) -> int:
        """The most frames that the head can be given for it."""
        return self.room(utterance.samples)[0]

    @cached_property
    def learned(self) -> Any:
        return json.loads((self.assets / _LEARNED).read_bytes())

    def admit(self, corpus: Corpus) -> Corpus:
        return labelled(corpus, self.config.data.label) if self.config.data.label else corpus

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        train = corpora["train"]
        (self.assets / _LEARNED).write_text(json.dumps(self.learn(train)))
        # A label that cannot be read must not wait for the end of the run.
        for split in corpora.keys() & {"valid", "test"}:
            for utterance in corpora[split]:
                self.target(utterance)
        self.gather_statistics(train)
        return corpora

    def renewed(self, parent: Path) -> tuple[str, ...]:
        same = json.loads((parent / _LEARNED).read_bytes()) == self.learned
        return () if same else ("head.output.",)

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        frames, room = self.room(samples)
        return self.augmenter.blank(room) | {"target": self.blank_target(frames)}

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        target = np.asarray(self.target(utterance))
        return self.augmenter.load(utterance, rng, training) | {"target": target}

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        output, frames = prediction
        return {"label": self.label(utterance), "answer": self.answer(output, int(frames))}

    def explain(self, record: Record) -> str:
        return json.dumps(record, ensure_ascii=False, default=str)

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> UnderHead:
        options = self.config.model
        if options.encoder == "filterbank":
            mels = StackedMels(self.filterbank, fixed=options.normalisation == "fixed")
            return UnderHead(mels, self.build_head(options.subsampling * options.mels, rngs, dtype))
        init = Initialiser(jax.random.bits(rngs.params()))
        encoder = SpeechEncoder(**encoders.options_of(self.config), dtype=dtype, init=init)
        return UnderHead(encoder, self.build_head(options.width, rngs, dtype))

    def forward(
        self,
        model: Any,
        audio: Float[Array, "rows samples"],
        samples: Int[Array, " rows"],
        batch: Batch | None = None,
        seed: Seed | None = None,
    ) -> tuple[Array, Int[Array, " rows"]]:
        """The outputs, and each row's frames. Only training passes its `batch` and a `seed`."""
        features, frames = model.encoder.features(audio, samples)
        if batch is not None:
            features = self.augmenter.features(features, frames, batch, True)
        return model(features, jnp.where(samples > 0, frames, 0), seed)

    def loss(self, model: Any, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        return self._run(model, batch, seeds)[0]

    def predict(self, model: Any, batch: Batch, final: bool) -> tuple[dict[str, Metric], Any]:
        return self._run(model, batch, None)

    def _run(self, model: Any, batch: Batch, seeds: Seeds | None) -> tuple[dict[str, Metric], Any]:
        training = seeds is not None
        audio, samples = self.augmenter.waveforms(batch, training)
        drawn = (batch, seeds.call) if seeds else ()
        outputs, frames = self.forward(model, audio, samples, *drawn)
        targets, real = self.augmenter.repeat(batch["target"], training), samples > 0
        metrics = {}
        for name, values in self.measure(outputs, frames, targets).items():
            # A mean over the batch would be broadcast, with the filler rows in it.
            if jnp.shape(values) != real.shape:
                raise UserError(
                    f"measure() gave {name} the shape {jnp.shape(values)}. Give one number for each"
                    f" row, {real.shape}."
                )
            total = jnp.where(real, values, 0).sum(dtype=jnp.float32)
            metrics[name] = Metric(total, real.sum(dtype=jnp.float32))
        return metrics, (outputs, frames)
