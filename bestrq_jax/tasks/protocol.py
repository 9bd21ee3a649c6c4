"""What the training loop asks of a task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.models.hashing import Seed


class Metric(NamedTuple):
    """A sum, and what to divide it by. Both add up over rows, calls, devices and hosts."""

    total: Any
    weight: Any


class Seeds(NamedTuple):
    """Randomness for training, as words that `jax.random.key` also takes.

    What belongs to one row is drawn in `Task.load` instead.
    """

    update: Seed
    """The same for all of an update's calls and devices."""
    call: Seed
    """Different for each call and device."""


class Task(Protocol):
    splits_long_audio: bool
    """Whether audio over `data.max_seconds` becomes windows, or is left out."""
    architecture: tuple[str, ...]
    """The config keys that weights depend on, which `init_from` therefore inherits."""
    adaptable: tuple[str, ...]
    """Those of them that a preset may still change, for training to adapt the weights to."""

    def __init__(self, config: ConfigDict) -> None: ...

    # On the host.

    def prepare(self, train: Corpus, assets: Path) -> None:
        """Writes what is derived from the corpus into `assets`. One process runs it, once."""

    def start(self, model: Any, assets: Path) -> None:
        """Puts what `prepare` found into a model that is about to train."""

    def blank(self, samples: int) -> dict[str, np.ndarray]:
        """A filler row of weight zero, with room for an utterance of `samples` samples."""

    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        """One row's arrays, which the loader writes over the start of a blank's."""

    def score(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        """Numbers to report, from the summed results of `loss`."""

    # Compiled.

    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.Module: ...

    def loss(
        self, model: Any, batch: Mapping[str, Array], seeds: Seeds | None
    ) -> dict[str, Metric]:
        """Metrics, of which `loss` is minimised. Validation passes no `seeds`."""
