"""Choosing a trial's values."""

import math
import zlib
from collections.abc import Sequence
from typing import Literal

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from bestrq_jax.search.space import Point, Space

Direction = Literal["minimize", "maximize"]

_RANDOM_TRIALS = 6


def propose(space: Space, trials: Sequence[FrozenTrial], direction: Direction, seed: int) -> Point:
    """A point that none of `trials` has. The space must still hold one.

    It depends on the seed and the trials alone, so it is the same whichever worker asks.
    """
    seed = zlib.crc32(f"{seed} {len(trials)}".encode())
    sampler = TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
    study = optuna.create_study(sampler=sampler, direction=direction)
    for trial in trials:
        if trial.state == TrialState.FAIL:
            # The sampler ignores failures, and would keep coming back to them.
            worst = math.inf if direction == "minimize" else -math.inf
            trial = optuna.create_trial(
                params=trial.params, distributions=trial.distributions, value=worst
            )
        study.add_trial(trial)
    taken = [trial.params for trial in trials]
    point, study.sampler = study.ask(dict(space)).params, RandomSampler(seed)
    while point in taken:
        point = study.ask(dict(space)).params
    return point
