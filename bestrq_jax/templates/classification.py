"""One class for each utterance, from the manifest's column `data.label`.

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


class Classification(Supervised):
    best_by = "error"  # The validation metric whose lowest picks the best checkpoint.

    def label(self, utterance: Utterance) -> str:
        """YOUR LABELS COME FROM HERE. `utterance.labels` holds its row of the manifest."""
        return utterance.labels[self.config.data.label].strip()

    def learn(self, train: Iterable[Utterance]) -> dict[str, int]:
        """Runs once. The run keeps the result, as `self.learned`."""
        return {name: index for index, name in enumerate(sorted(set(map(self.label, train))))}

    def target(self, utterance: Utterance) -> np.ndarray:
        # A class that training never saw is always an error.
        return np.array(self.learned.get(self.label(utterance), -1))

    def blank_target(self, frames: int) -> np.ndarray:
        return np.zeros((), np.int32)

    def build_head(self, inputs: int, rngs: nnx.Rngs, dtype: DTypeLike) -> Network:
        return Network(inputs, len(self.learned), self.config.model, rngs, dtype)

    def measure(
        self, outputs: jax.Array, frames: jax.Array, targets: jax.Array
    ) -> dict[str, jax.Array]:
        """One number a row for each metric. Their means are logged, and `loss` is minimised."""
        wanted = jax.nn.one_hot(targets, len(self.learned))
        loss = -(wanted * jax.nn.log_softmax(outputs)).sum(-1)
        return {"loss": loss, "error": outputs.argmax(-1) != targets}

    def answer(self, output: np.ndarray, frames: int) -> str:
        """What `predict` returns for one row of the outputs."""
        return list(self.learned)[output.argmax()]
