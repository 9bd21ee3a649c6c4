"""A search's objective, its winner, and the command that trains the winner again."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optuna.trial import FrozenTrial, TrialState

from bestrq_jax.search.folder import Folder
from bestrq_jax.search.sampling import Direction
from bestrq_jax.search.space import as_text
from bestrq_jax.training.run import write_whole

STATES = {
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "running": TrialState.RUNNING,
}


class Score(NamedTuple):
    value: float
    loss: float
    step: int


@dataclass
class Results:
    best_by: str
    folder: Folder
    config: str
    """What follows `--config`."""
    overrides: Mapping[str, Any]

    @property
    def metric(self) -> str:
        return self.best_by.removeprefix("-")

    @property
    def direction(self) -> Direction:
        return "minimize" if self.metric == self.best_by else "maximize"

    def rank(self, score: Score) -> tuple[float, float]:
        """As among checkpoints: the lowest is the best, and the loss settles a tie."""
        return score.value if self.direction == "minimize" else -score.value, score.loss

    def validations(self, lines: Sequence[Mapping[str, Any]]) -> list[Score | None]:
        """From a run's metrics. None stands for one that was not finite."""
        found = [(x[self.metric], x["loss"], x["step"]) for x in lines if x["split"] == "valid"]
        return [None if None in values else Score(*values) for values in found]

    def write(self, trials: Sequence[FrozenTrial]) -> dict[str, Any] | None:
        """Brings `best.json` up to date, once a trial has finished, and returns what it holds."""
        if not (finished := [trial for trial in trials if trial.state == TrialState.COMPLETE]):
            return None
        best = min(finished, key=lambda trial: self.rank(Score(*trial.user_attrs["score"])))
        values = {**self.overrides, **best.params}
        command = [
            *("bestrq", "train", f"--config={self.config}"),
            f"--workdir={self.folder.path / f'best-{best.number}'}",
            *(f"--config.{key}={as_text(value)}" for key, value in values.items()),
        ]
        summary = {
            "trial": best.number,
            "metric": self.metric,
            "value": best.value,
            "step": Score(*best.user_attrs["score"]).step,
            "params": best.params,
            "command": shlex.join(command),
            "trials": count(trials),
        }
        write_whole(self.folder.best_file, json.dumps(summary, indent=2) + "\n")
        return summary


def count(trials: Sequence[FrozenTrial]) -> dict[str, int]:
    return {name: sum(trial.state == state for trial in trials) for name, state in STATES.items()}


def values_of(trial: FrozenTrial) -> str:
    return ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in trial.params.items()
    )
