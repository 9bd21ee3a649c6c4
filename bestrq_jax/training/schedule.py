"""Learning rates, from where a run stands."""

import math

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from bestrq_jax.training.checkpoints import Progress

_LEAST_IMPROVEMENT = 0.0025


def noam_rate(step: int, peak: float, warmup_steps: int) -> float:
    """The rate of update number `step`, counted from 1."""
    warmup = max(warmup_steps, 1)
    return peak * min(step / warmup, math.sqrt(warmup / step))


def rates_of(train: ConfigDict, progress: Progress, epoch: int) -> Float[np.ndarray, " 2"]:
    """The general rate and the encoder's, for the update that reaches `progress`.

    No schedule reads `train.steps`, so that a run that is extended equals an unbroken one.
    """
    own = (train.encoder_learning_rate, train.encoder_anneal_factor)
    general = (train.learning_rate, train.anneal_factor)
    encoder = [
        shared if value is None else value for value, shared in zip(own, general, strict=True)
    ]
    peaks, factors = np.array([general, encoder]).T
    if train.schedule == "noam":
        return np.array([noam_rate(progress.step, peak, train.warmup_steps) for peak in peaks])
    rates = peaks * min(1, progress.step / max(train.warmup_steps, 1))
    if train.schedule == "newbob":
        return rates * factors**progress.plateaus
    if train.schedule == "linear":
        done = epoch / max(train.epochs - 1, 1)
        if train.decay_steps:
            done = progress.step / train.decay_steps
        return rates * (1 - min(done, 1) * (1 - train.final_share))
    return rates


def anneal(progress: Progress, score: float) -> Progress:
    """NewBob: counts a validation that is hardly better than the one before it."""
    if not math.isfinite(score):
        return progress._replace(plateaus=progress.plateaus + 1)
    before = progress.annealed_at
    stalled = before is not None and not before - score >= _LEAST_IMPROVEMENT * abs(before) > 0
    return progress._replace(plateaus=progress.plateaus + stalled, annealed_at=score)
