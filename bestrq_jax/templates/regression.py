"""One number for each utterance, from the manifest's column `data.label`.

A run keeps a copy of this file, so put all of your code in it.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Utterance
from bestrq_jax.tasks.supervised import Supervised


class Network(nnx.Module):
    """YOUR MODEL GOES HERE. The loop seeds dropout, and switches between training and testing."""

    def __init__(
        self, inputs: int, outputs: int, options: ConfigDict, rngs: nnx.Rngs, dtype: DTypeLike
    ) -> None:
        self.conv = nnx.Conv(inputs, options.hidden, 3, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(options.hidden, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(options.dropout, rngs=rngs)
        # With other labels, init_from renews the layer of this name.
        self.output = nnx.Linear(options.hidden, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        """`x` is (rows, time, inputs), a frame each 40 ms. `real` (rows, time, 1) is false, and
        `x` zero, in the padding. Keep it out of whatever looks across time.
        """
        x = nnx.relu(self.norm(self.conv(x), mask=real))
        mean = (x * real).sum(1) / jnp.maximum(real.sum(1), 1)
        return self.output(self.dropout(mean))


class Regression(Supervised):
    best_by = "absolute_error"  # The validation metric whose lowest picks the best checkpoint.

    def label(self, utterance: Utterance) -> float:
        """YOUR LABELS COME FROM HERE. `utterance.labels` holds its row of the manifest."""
        if self.config.data.label:
            return self.number(utterance)
        # Without a column, a stand-in that any audio has: its level in decibels.
        return float(10 * np.log10(np.square(utterance.read()).mean() + 1e-10))

    def learn(self, train: Iterable[Utterance]) -> dict[str, float]:
        """Runs once. The run keeps the result, as `self.learned`."""
        values = np.array([self.label(utterance) for utterance in train])
        return {"mean": values.mean(), "deviation": values.std() or 1.0}

    def target(self, utterance: Utterance) -> np.ndarray:
        # Standardised, so that one learning rate suits any unit.
        return np.array((self.label(utterance) - self.learned["mean"]) / self.learned["deviation"])

    def blank_target(self, frames: int) -> np.ndarray:
        return np.zeros((), np.float32)

    def build_head(self, inputs: int, rngs: nnx.Rngs, dtype: DTypeLike) -> Network:
        return Network(inputs, 1, self.config.model, rngs, dtype)

    def measure(
        self, outputs: jax.Array, frames: jax.Array, targets: jax.Array
    ) -> dict[str, jax.Array]:
        """One number a row for each metric. Their means are logged, and `loss` is minimised."""
        error = outputs[:, 0] - targets
        return {"loss": error**2, "absolute_error": abs(error) * self.learned["deviation"]}

    def answer(self, output: np.ndarray, frames: int) -> float:
        """What `predict` returns for one row of the outputs."""
        return float(output[0]) * self.learned["deviation"] + self.learned["mean"]
