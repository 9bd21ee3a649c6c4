"""Scaling features to zero mean and unit deviation in each bin."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask

_MIN_DEVIATION = 1e-10


class Statistic(nnx.Variable):
    """Saved with the weights, and never trained."""


class Statistics(NamedTuple):
    frames: float
    mean: Float[np.ndarray, " mels"]
    std: Float[np.ndarray, " mels"]


def gather_statistics(features: Iterable[Float[np.ndarray, "frames mels"]]) -> Statistics:
    """Weighs every frame alike, however the frames are grouped."""
    frames, total, squares = 0, np.zeros(()), np.zeros(())
    for block in features:
        block = block.astype(np.float64)
        frames += len(block)
        total = total + block.sum(0)
        squares = squares + np.square(block).sum(0)
    mean = total / frames
    std = np.sqrt(np.maximum(squares / frames - np.square(mean), 0))
    # A bin that never varied here must not magnify other audio without bound.
    return Statistics(frames, mean, np.where(std < 1e-2, 1, std))


def subtract_mean(
    features: Float[Array, "batch frames mels"], frames: Int[Array, " batch"]
) -> Float[Array, "batch frames mels"]:
    """Each utterance less its own mean, and zero in its padding."""
    real = length_mask(frames, features.shape[1])[..., None]
    count = jnp.maximum(frames, 1)[:, None, None]
    # Measured from the first frame, a constant bin is exactly zero, where its rounding error
    # would otherwise be scaled up to one.
    offset = jnp.where(real, features - features[:, :1], 0)
    return jnp.where(real, offset - offset.sum(1, keepdims=True) / count, 0)


class Normaliser(nnx.Module):
    """Uses each utterance's own statistics or, if `fixed`, the stored ones of a corpus."""

    def __init__(self, mels: int, *, fixed: bool) -> None:
        self.fixed = fixed
        self.frames = Statistic(jnp.zeros(()))
        self.mean = Statistic(jnp.zeros(mels))
        self.std = Statistic(jnp.ones(mels))

    def __call__(
        self, features: Float[Array, "batch frames mels"], frames: Int[Array, " batch"]
    ) -> Float[Array, "batch frames mels"]:
        if self.fixed:
            real = length_mask(frames, features.shape[1])[..., None]
            centred, std = jnp.where(real, features - self.mean[...], 0), self.std[...]
        else:
            centred, count = subtract_mean(features, frames), jnp.maximum(frames, 1)[:, None, None]
            std = jnp.sqrt(jnp.square(centred).sum(1, keepdims=True) / count)
        return centred / jnp.maximum(std, _MIN_DEVIATION)

    def store(self, statistics: Statistics) -> None:
        for name, value in statistics._asdict().items():
            setattr(self, name, Statistic(np.asarray(value, np.float32)))
