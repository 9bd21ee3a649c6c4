"""What a task gives to have its model exported to PyTorch, and imported."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Shaped, Table


class Export(NamedTuple):
    states: Mapping[str, Mapping[str, Any]]
    """State dicts, by the stem of their file."""
    hyperparams: str
    """The YAML that builds the modules, without a `pretrainer`. Loading it runs code, so it
    must hold no text of the user's."""
    loadables: Mapping[str, str]
    """For the `pretrainer`: each file's stem, and the key in `hyperparams` that it loads into."""
    files: Mapping[str, bytes] = {}
    """Any others, by name."""
    notes: Sequence[str] = ()

    @classmethod
    def of_weights(cls, weights: Shaped) -> "Export":
        """For a model that SpeechBrain cannot build."""
        note = "SpeechBrain has no such model, so the arrays keep their names and their layout."
        state = {name: np.asarray(value) for name, value in weights.items()}
        return cls({"model": state}, "", {}, notes=[note])


class Found(NamedTuple):
    tensors: Arrays
    values: dict[str, Any]
    """The config's sizes, by key."""


class Converter(ABC):
    resumable = False
    """Whether an import also takes the optimiser, and trains on in its own directory."""

    def unbuildable(self, config: ConfigDict) -> list[str]:
        """The settings, as `key=value`, for which an export has no SpeechBrain modules."""
        return []

    @abstractmethod
    def table(self, config: ConfigDict) -> Table: ...

    @abstractmethod
    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export: ...

    @abstractmethod
    def read(self, origin: Source, assets: Path) -> Found:
        """Also writes the labels or the tokenizer into the new run's `assets`."""

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        """Config values that tensors cannot show. Refuses a model that ours would not equal."""
        return {}

    def weights(
        self, tensors: Arrays, config: ConfigDict, shapes: Shaped, origin: Source, assets: Path
    ) -> Arrays:
        return self.table(config).from_torch(tensors, shapes, str(origin.folder))
