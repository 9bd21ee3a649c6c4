"""What the training loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, UInt32
from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.selection import hold_out
from bestrq_jax.errors import UserError
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.weights import Weights
from bestrq_jax.torch_compat.converter import Converter

Batch = Mapping[str, Array]
SHARED = "shared"
"""The entry of a final prediction's batch that holds `Task.shared`."""
Corpora = dict[str, Corpus]
"""By name: `train`, `valid` and `test`, and the sounds `noise` and `rir`."""
Record = dict[str, Any]
"""What evaluation found for one utterance, as values that JSON can hold."""


class Metric(NamedTuple):
    """A sum, and what to divide it by. Both add up over rows, calls, devices and hosts."""

    total: Any
    weight: Any


class Seeds(NamedTuple):
    """Randomness for training, as words that `jax.random.key` also takes, and where training is.

    What belongs to one row is drawn in `Task.load` instead.
    """

    update: Seed
    """The same for all of an update's calls and devices."""
    call: Seed
    """Different for each call and device."""
    epoch: UInt32[Array, ""]
    """Counted from 0."""


class OtherRun(NamedTuple):
    path: Path
    config: ConfigDict
    assets: Path
    weights: Callable[[], Weights]
    """Reads its best checkpoint."""


OpenRun = Callable[[str | Path], OtherRun]


RECURRENT_CPU_SECONDS = 160.0
"""An LSTM reads all its weights for each frame of a call, so it is slow on few rows."""


class Preparation(ABC):
    """What a config names in place of a task if it trains no weights."""

    use: str
    """How to pass the finished run on, up to the equals sign."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    @abstractmethod
    def write(self, assets: Path) -> list[str]:
        """Returns lines for the user."""


class Task(ABC):
    """A task gives `blank`, `load`, `build_model` and `loss`. The rest has defaults."""

    splits_long_audio = False
    """Whether audio over `data.max_seconds` becomes windows, or is left out."""
    evaluates_with_sounds = False
    """Whether `evaluate` calls `use`, with the noise, the responses and its data as `train`."""
    architecture: tuple[str, ...] = ()
    """The config keys that weights depend on, which `init_from` a run of this task inherits."""
    encoder_keys: tuple[str, ...] = ()
    """Those that it inherits, with the weights of `encoder`, from a run of another task."""
    adaptable: tuple[str, ...] = ()
    """Those that a preset may still change, for training to adapt the weights to."""
    best_by = "loss"
    """The validation score that picks the best checkpoint: its lowest or, with a "-", highest."""
    anneal_by = "loss"
    """The validation score that the NewBob schedule expects to fall."""
    frozen: tuple[str, ...] = ()
    """The starts of the names of parameters that are not trained."""
    cpu_seconds = 36.0
    """The audio of one call on a CPU, which is fastest when a call's arrays stay near its cache."""
    interface = "bestrq_jax.inference.loading:Loaded"
    """The class that `bestrq_jax.load` returns."""
    converter: Converter | None = None
    """What exports the model to PyTorch, and imports it."""

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        """The run's `assets` folder is empty until `prepare` has run, so read it on first use."""
        self.config, self.assets = config, assets
        self.adjusted: Collection[str] = ()
        """The keys of `config.decode` that are not the run's own."""

    def adjust(self, settings: Mapping[str, Any]) -> Self:
        """The task with other values in `config.decode`. None leaves one as it is."""
        if not (given := {key: value for key, value in settings.items() if value is not None}):
            return self
        values = self.config.to_dict()
        known = values.get("decode", {})
        if unknown := sorted(given.keys() - known.keys()):
            has = f"It has {', '.join(known)}." if known else "It does not decode."
            raise UserError(f"this kind of model has no setting {unknown[0]}. {has}")
        task = type(self)(ConfigDict(values | {"decode": known | given}), self.assets)
        task.adjusted = given.keys()
        return task

    def borrow(self, open_run: OpenRun) -> None:  # noqa: B027
        """Reads the run that `config.lm` names. Every process does so, before `begin`."""

    def shared(self, open_run: OpenRun) -> Weights:
        """Arrays that a final `predict` needs besides the model's. Each device gets them whole."""
        return {}

    # On the host, before training. One process runs the first four, when the run first starts.

    def begin(self, parent: Path | None) -> None:  # noqa: B027
        """Writes into `assets` what needs no corpus, before any is scanned. See `prepare`."""

    def admit(self, corpus: Corpus) -> Corpus:
        """The rows that the task can use, such as those with a label. `evaluate` asks too."""
        return corpus

    def split(self, corpora: Corpora) -> Corpora:
        """Adds `valid` if it is missing."""
        if "valid" in corpora:
            return corpora
        train, valid = hold_out(corpora["train"])
        return corpora | {"train": train, "valid": valid}

    def prepare(self, corpora: Corpora, parent: Path | None) -> Corpora:
        """Writes what is derived from the data into `assets`, and may leave more rows out.

        `parent` is the assets of the run of this same task that `init_from` names.
        """
        return corpora

    def renewed(self, parent: Path) -> tuple[str, ...]:
        """The starts of the names of that run's weights that do not fit, as for other labels."""
        return ()

    def use(self, corpora: Corpora) -> list[str]:
        """Gives each process the data before any row is loaded. Returns lines for the user."""
        return []

    def start(self, model: Any) -> None:  # noqa: B027
        """Puts what `prepare` found into a model that is about to train."""

    # On the host, for each row.

    @abstractmethod
    def blank(self, samples: int) -> dict[str, np.ndarray]:
        """A filler row of weight zero, with room for an utterance of `samples` samples."""

    @abstractmethod
    def load(
        self, utterance: Utterance, rng: np.random.Generator, training: bool
    ) -> dict[str, np.ndarray]:
        """One row's arrays, which the loader writes over the start of a blank's."""

    def decode(self, utterance: Utterance, prediction: Any, final: bool) -> Record:
        """Judges one row of `predict`'s second result. The record is given its `id`."""
        return {}

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        """Numbers to report, from the summed metrics and, in evaluation, all the records."""
        means = {name: metric.total / (metric.weight or np.nan) for name, metric in metrics.items()}
        return {name: float(mean) for name, mean in ({"loss": means["loss"]} | means).items()}

    def explain(self, record: Record) -> str | None:
        """An utterance's lines in the file of details that a test and `evaluate` write."""
        return None

    # Compiled.

    @abstractmethod
    def build_model(self, rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.Module: ...

    @abstractmethod
    def loss(self, model: Any, batch: Batch, seeds: Seeds | None) -> dict[str, Metric]:
        """Metrics, of which `loss` is minimised. Evaluation passes no `seeds`.

        Changes to the model's `nnx.BatchStat`s are averaged over an update, and applied with it.
        """

    def predict(self, model: Any, batch: Batch, final: bool) -> tuple[dict[str, Metric], Any]:
        """Evaluation's metrics, and a tree of arrays with rows first for `decode`, or None.

        `final` is true in a test and in `evaluate`, which can afford a wider search.
        """
        return self.loss(model, batch, None), None
