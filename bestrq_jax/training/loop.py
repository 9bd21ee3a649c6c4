"""The training loop, from one update to the next."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.console import Advance
from bestrq_jax.data.loader import TALLIED, Call, Loader
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.errors import UserError
from bestrq_jax.models.weights import Weights
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.datasets import check_bad_share
from bestrq_jax.training.evaluation import Evaluation
from bestrq_jax.training.metrics_log import MetricsLog, without_nan
from bestrq_jax.training.optimiser import OptimiserState
from bestrq_jax.training.schedule import anneal, rates_of
from bestrq_jax.training.signals import StopRequest
from bestrq_jax.training.steps import Outcome, Steps, Sums, add_on_host
from bestrq_jax.training.units import units_of

# The share of bad rows is judged over this many, or over an epoch if that is shorter.
_BAD_ROWS_WINDOW = 1000

_add = jax.jit(lambda a, b: jax.tree.map(jnp.add, a, b))


def last_step(progress: Progress, plan: TrainingPlan, config: ConfigDict) -> int:
    """Where `train.steps` or `train.epochs` ends the run, whichever comes first."""
    return int(min(config.train.steps, progress.step + len(plan) - progress.position))


class _Interval:
    """The updates since the last line of the log."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.applied: Sums | None = None
        self.length = self.bad = 0.0

    def speed(self) -> float:
        return self.length / (time.monotonic() - self.began)


class _Pending(NamedTuple):
    outcome: Outcome
    rates: np.ndarray


@dataclass
class Loop:
    config: ConfigDict
    steps: Steps
    plan: TrainingPlan
    loader: Loader
    validate: Evaluation
    checkpoints: Checkpoints
    log: MetricsLog | None
    """None in all processes but one."""
    stop: StopRequest
    weights: Weights
    state: OptimiserState
    progress: Progress
    review: Callable[[], None] | None = None
    """Called after each validation but the last. It may raise, to give the run up."""

    def __post_init__(self) -> None:
        self._last = last_step(self.progress, self.plan, self.config)
        self._saved, self._saved_at = self.progress.step, time.monotonic()
        self._gradients = self.steps.zero_gradients()
        self._sums: Sums | None = None
        self._interval = _Interval()
        self._rows = self._bad = 0.0
        self._units = units_of(self.config)

    def run(self, advance: Advance) -> None:
        """Trains to the end, or until asked to stop."""
        try:
            self._train(advance)
            self._save()
        except Exception:
            # A save under way is worth finishing, unless it needs processes that may be dead.
            if jax.process_count() == 1:
                self.checkpoints.wait()
            raise
        self.checkpoints.wait()

    def _train(self, advance: Advance) -> None:
        pending = None
        with self.loader.calls(self.progress.position) as calls:
            while self.progress.step < self._last:
                call = next(calls)
                self._accumulate(call)
                # An update is looked at only now that the devices have work again. Accumulating
                # changes no weights, so they can still be validated and saved.
                stopping = pending is not None and self._review(pending, advance)
                pending = None
                # Alone, a process needs no one's agreement, and drops the update that it began.
                if stopping or (self.stop.made and jax.process_count() == 1):
                    break
                if call.last:
                    pending = self._apply()
            if pending is not None:
                self._review(pending, advance)

    @property
    def _epoch(self) -> int:
        """That of the update under way, from 0."""
        return self.progress.position // self.plan.updates_per_epoch

    def _accumulate(self, call: Call) -> None:
        seed, step = self.config.seed, self.progress.step + 1
        where = np.array([seed, step, call.number, self._epoch], np.uint32)
        self._gradients, sums = self.steps.accumulate(
            self.weights, self._gradients, call.batch, self.state["loss_scale"], where
        )
        # One call waits behind the running one; more would only hold memory and delay a stop.
        earlier = jax.block_until_ready(self._sums)
        self._sums = sums if earlier is None else _add(earlier, sums)

    def _apply(self) -> _Pending:
        train, devices = self.config.train, self.steps.devices
        epoch, self.progress = self._epoch, self.progress.next()
        rates = rates_of(train, self.progress, epoch)
        # Signals and clocks differ between processes, so their verdicts ride with the gradients.
        overdue = time.monotonic() - self._saved_at >= 60 * train.checkpoint_minutes
        requests = np.tile(np.array([self.stop.made, overdue], np.float32), (len(devices.local), 1))
        self.weights, self.state, outcome = self.steps.apply(
            self.weights,
            self.state,
            self._gradients,
            self._sums,
            devices.place(requests),
            rates.astype(np.float32),
        )
        self._sums = None
        return _Pending(outcome, rates)

    def _review(self, pending: _Pending, advance: Advance) -> bool:
        """Logs, validates and saves as they fall due. Returns whether to stop."""
        train, step = self.config.train, self.progress.step
        outcome = jax.device_get(pending.outcome)
        self.checkpoints.check()
        self._count(outcome)
        advance(1, f"{self._interval.speed():,.0f} {self._units.speed}")
        ends = step == self._last
        if ends or step == 1 or step % train.log_every == 0:
            self._log(outcome, pending.rates)
        if outcome.counters["skipped_in_a_row"] >= train.max_skipped:
            raise UserError(
                f"the last {train.max_skipped} updates, up to step {step}, were not finite and were"
                " skipped. Lower train.learning_rate, or try train.precision=bf16 or fp32."
            )

        paused = time.monotonic()
        stopping, overdue = outcome.requests > 0
        due = self.progress.position % self.plan.updates_per_epoch == 0
        if train.eval_every:
            due = step % train.eval_every == 0
        if due or ends:
            self._validate(due)
        if due and not ends and self.review:
            self.review()
        if due or ends or overdue or step % train.checkpoint_every == 0:
            self._save()
        self._interval.began += time.monotonic() - paused
        return bool(stopping)

    def _validate(self, due: bool) -> None:
        """One that is not `due` leaves the schedule alone, in case the run is extended."""
        task, scores = self.steps.task, self.validate(self.weights).scores
        rank = -scores[task.best_by[1:]] if task.best_by[0] == "-" else scores[task.best_by]
        self.progress = self.progress._replace(
            valid_loss=scores["loss"], rank=rank, scores=without_nan(scores)
        )
        if due:
            self.progress = anneal(self.progress, scores[task.anneal_by])
        if self.log:
            self.log.write(self.progress.step, "valid", scores)

    def _count(self, outcome: Outcome) -> None:
        tally = dict(zip(TALLIED, outcome.sums.tally.tolist(), strict=True))
        interval = self._interval
        interval.length += tally["seconds"] * self._units.in_a_second
        interval.bad += tally["bad"]
        if not outcome.counters["skipped_in_a_row"]:
            interval.applied = add_on_host(interval.applied, outcome.sums)
        self._rows += tally["rows"]
        self._bad += tally["bad"]
        if self._rows >= min(_BAD_ROWS_WINDOW, self.plan.rows_per_epoch):
            most = self.config.data.max_bad_share
            check_bad_share(self._bad, self._rows, most, "recent utterances")
            self._rows = self._bad = 0

    def _log(self, outcome: Outcome, rates: np.ndarray) -> None:
        interval, self._interval = self._interval, _Interval()
        if self.log is None:
            return
        applied, task = interval.applied, self.steps.task
        values = {"loss": np.nan} if applied is None else task.score(applied.metrics, [])
        values["learning_rate"] = float(rates[0])
        if self.config.train.encoder_learning_rate is not None:
            values["encoder_learning_rate"] = float(rates[1])
        values |= {
            "gradient_norm": float(outcome.gradient_norm),
            "epoch": self.progress.position / self.plan.updates_per_epoch,
            # A task that counts its own has the last word.
            self._units.metric: values.get(self._units.metric, interval.length),
            f"{self._units.metric}_per_second": interval.speed(),
            "skipped": int(outcome.counters["skipped"]),
            "bad_rows": int(interval.bad),
        }
        if self.steps.scaled:
            values["loss_scale"] = float(outcome.counters["loss_scale"])
        self.log.write(self.progress.step, "train", values)

    def _save(self) -> None:
        if self.progress.step != self._saved:
            self.checkpoints.save(self.progress, model=self.weights, optimiser=self.state)
            self._saved, self._saved_at = self.progress.step, time.monotonic()
