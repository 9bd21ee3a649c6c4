"""A sequence of symbols for each utterance, from the manifest's column `data.label`, by CTC.

A run keeps a copy of this file, so put all of your code in it.
"""

from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Utterance
from bestrq_jax.decoding.ctc import greedy
from bestrq_jax.decoding.errors import error_rates
from bestrq_jax.models.ctc import ctc_loss
from bestrq_jax.tasks.protocol import Metric, Record
from bestrq_jax.tasks.supervised import Supervised

SEPARATOR = ""  # Between symbols: nothing for characters, " " for phones or tags.


class Network(nnx.Module):
    """YOUR MODEL GOES HERE. The loop seeds dropout, and switches between training and testing."""

    def __init__(
        self, inputs: int, outputs: int, options: ConfigDict, rngs: nnx.Rngs, dtype: DTypeLike
    ) -> None:
        self.conv = nnx.Conv(inputs, options.hidden, 3, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(options.hidden, momentum=0.9, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(options.hidden, options.hidden, dtype=dtype, rngs=rngs))
        self.dropout = nnx.Dropout(options.dropout, rngs=rngs)
        # With other labels, init_from renews the layer of this name.
        self.output = nnx.Linear(options.hidden, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        """`x` is (rows, time, inputs), a frame each 40 ms. `real` (rows, time, 1) is false, and
        `x` zero, in the padding. Keep it out of whatever looks across time.
        """
        x = nnx.relu(self.norm(self.conv(x), mask=real))
        x += self.rnn(x, seq_lengths=real.sum((1, 2)))
        return self.output(self.dropout(x))


class Labelling(Supervised):
    best_by = "wer" if SEPARATOR else "cer"  # Its lowest in validation picks the best checkpoint.

    def label(self, utterance: Utterance) -> str:
        """YOUR LABELS COME FROM HERE. `utterance.labels` holds its row of the manifest."""
        return " ".join(utterance.labels[self.config.data.label].split())

    def symbols(self, utterance: Utterance) -> list[str]:
        return self.label(utterance).split(SEPARATOR) if SEPARATOR else list(self.label(utterance))

    def learn(self, train: Iterable[Utterance]) -> dict[str, int]:
        """Runs once. The run keeps the result, as `self.learned`. Id 0 is CTC's blank."""
        found = {symbol for utterance in train for symbol in self.symbols(utterance)}
        return {symbol: index for index, symbol in enumerate(sorted(found), 1)}

    def target(self, utterance: Utterance) -> np.ndarray:
        ids = [self.learned[symbol] for symbol in self.symbols(utterance) if symbol in self.learned]
        # One symbol more than there are frames is enough to show that they cannot fit.
        return np.array(ids[: self.frames(utterance) + 1], np.int32)

    def blank_target(self, frames: int) -> np.ndarray:
        return np.zeros(frames + 1, np.int32)

    def build_head(self, inputs: int, rngs: nnx.Rngs, dtype: DTypeLike) -> Network:
        return Network(inputs, len(self.learned) + 1, self.config.model, rngs, dtype)

    def measure(
        self, outputs: jax.Array, frames: jax.Array, targets: jax.Array
    ) -> dict[str, jax.Array]:
        """One number a row for each metric. Their means are logged, and `loss` is minimised."""
        lengths = (targets > 0).sum(1)
        losses, possible = ctc_loss(outputs, frames, targets, lengths)
        return {"loss": losses / lengths.clip(1), "too_long": ~possible}

    def answer(self, output: np.ndarray, frames: int) -> str:
        """What `predict` returns for one row of the outputs."""
        symbols = ["", *self.learned]
        return SEPARATOR.join(symbols[id] for id in greedy(output[:frames].argmax(-1)).tokens)

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        """Adds what needs the answers. Only evaluation has `records`."""
        labels, answers = ([record[key] for record in records] for key in ("label", "answer"))
        return super().score(metrics, records) | (error_rates(labels, answers) if records else {})
