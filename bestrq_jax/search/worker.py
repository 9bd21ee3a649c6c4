"""One worker of a search: it takes trials, trains each in a process, and records how it ended."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import optuna
from optuna.trial import FrozenTrial, TrialState

from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.search.folder import Folder
from bestrq_jax.search.processes import Ending, Stopped, in_process, training
from bestrq_jax.search.results import Results, values_of
from bestrq_jax.search.sampling import propose
from bestrq_jax.search.space import Point, Space, at
from bestrq_jax.training.config import Request
from bestrq_jax.training.metrics_log import read_metrics
from bestrq_jax.training.run import Run
from bestrq_jax.training.signals import StopRequest


@dataclass
class Worker:
    request: Request
    space: Space
    folder: Folder
    results: Results
    controls: list[Point]
    prune: bool
    prepare: Callable[..., None]
    """Makes the settings of a process that trains."""
    stop: StopRequest
    _particular: set[str] = field(default_factory=set)
    """Errors that some values are known to avoid."""

    def work(self, trials: int) -> None:
        """Returns when each of `trials` has ended, or is with another worker."""
        while claimed := self._claim(trials):
            trial, hold = claimed
            with hold:
                self._end(trial, self._try(trial))
            if self.stop.made:
                raise Stopped

    def _claim(self, trials: int) -> tuple[FrozenTrial, IO[str]] | None:
        direction = self.results.direction
        with self.folder.study(direction) as study:
            known = study.get_trials(deepcopy=False)
            for trial in known:
                if trial.state == TrialState.RUNNING and (hold := self.folder.hold(trial.number)):
                    say(f"trial {trial.number} goes on: {values_of(trial)}")
                    return trial, hold
            if len(known) >= trials:
                return None
            point = propose(self.space, known, direction, self.request.config.seed)
            hold = self.folder.hold(len(known))
            assert hold
            # One line of the journal, so that a kill never leaves half of a trial.
            study.add_trial(
                optuna.create_trial(
                    state=TrialState.RUNNING, params=point, distributions=dict(self.space)
                )
            )
            trial = study.get_trials(deepcopy=False)[-1]
        say(f"trial {trial.number} starts: {values_of(trial)}")
        return trial, hold

    def _try(self, trial: FrozenTrial) -> Ending:
        run = self.folder.run(trial.number)
        ending = self._train(trial.params, run, partial(self._report, trial.number))
        if ending.kind == "error" and self._fails_always(ending, trial.params, run):
            raise UserError(ending.result)
        return ending

    def _train(self, point: Point, run: Run, prunes: Callable[[], bool] | None) -> Ending:
        """Without `prunes`, for one step."""
        try:
            request = at(self.request, point if prunes else point | {"train.steps": 1})
        except UserError as error:
            return Ending("error", str(error))
        run.path.mkdir(exist_ok=True)
        work = partial(training, request, run.path, self.prepare)
        return in_process(work, run.path / "log.txt", self.stop, prunes or bool)

    def _fails_always(self, ending: Ending, point: Point, run: Run) -> bool:
        """Whether the same error meets both ends of the space, and so is not the trial's fault."""
        gist, scratch = _gist(ending, run), Run(run.path / "control")
        if gist in self._particular:
            return False
        for control in (each for each in self.controls if each != point):
            shutil.rmtree(scratch.path, ignore_errors=True)
            other = self._train(control, scratch, None)
            shutil.rmtree(scratch.path, ignore_errors=True)
            if _gist(other, scratch) != gist:
                self._particular.add(gist)
                return False
        return True

    def _report(self, number: int) -> bool:
        """Records the trial's new validations. Returns whether to give it up."""
        scores = self.results.validations(read_metrics(self.folder.run(number)))
        with self.folder.study(self.results.direction) as study:
            trial, known = self.folder.trial(study, number), study.trials[number]
            for count, score in enumerate(scores, 1):
                if score and count not in known.intermediate_values:
                    trial.report(score.value, count)
            return None in scores or (self.prune and trial.should_prune())

    def _end(self, trial: FrozenTrial, ending: Ending) -> None:
        number, run, results = trial.number, self.folder.run(trial.number), self.results
        self._report(number)
        scores = results.validations(read_metrics(run))
        if ending.kind in ("done", "pruned") and (None in scores or not scores):
            ending = Ending("error", "its validation was not finite.")
        with self.folder.study(results.direction) as study:
            live = self.folder.trial(study, number)
            if ending.kind == "done":
                best = min(filter(None, scores), key=results.rank)
                live.set_user_attr("score", best)
                study.tell(live, best.value)
                news = f"finished: {results.metric} {best.value:.4g} at step {best.step:,}"
            elif ending.kind == "pruned":
                study.tell(live, state=TrialState.PRUNED)
                news = f"was pruned after {len(scores)} validations"
            else:
                live.set_user_attr("error", ending.result)
                study.tell(live, state=TrialState.FAIL)
                news = f"failed: {ending.result} See {run.path / 'log.txt'}"
            results.write(study.trials)
        self.folder.tidy(number)
        say(f"trial {number} {news}")


def _gist(ending: Ending, run: Run) -> str:
    """An error without its place and its numbers, such as sizes."""
    return re.sub(r"\d[\d,.e+-]*", "0", str(ending.result).replace(str(run.path), ""))
