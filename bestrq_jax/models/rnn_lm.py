"""The LSTM language model."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.models.hashing import Seed, dropout, fold, random_normal
from bestrq_jax.models.layers import Initialiser, LayerNorm, Linear
from bestrq_jax.models.recurrent import LSTM, LSTMState
from bestrq_jax.models.weights import Skeleton

SIZES = ("embedding", "layers", "width", "dense_width")
"""The keyword arguments that shape the weights, besides the vocabulary."""


class LanguageModel(nnx.Module):
    """The defaults are the sizes of SpeechBrain's template.

    Its recogniser's `RNNLM` has `embedding=128, width=2048, dense_width=512`. A `dense_width` of
    0 leaves out the block between the LSTM and the head.
    """

    def __init__(
        self,
        *,
        vocabulary: int = 1000,
        embedding: int = 256,
        layers: int = 2,
        width: int = 512,
        dense_width: int = 0,
        dropout: float = 0.0,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, xavier=False, dtype=dtype, init=init)

        self.dropout = dropout
        self.embedding = nnx.Param(random_normal(init.seed(), (vocabulary, embedding)))
        self.rnn = LSTM(embedding, width, layers=layers, dropout=dropout, dtype=dtype, init=init)
        self.dense = linear(width, dense_width) if dense_width else None
        self.norm = LayerNorm(dense_width) if dense_width else None
        self.head = linear(dense_width or width, vocabulary)

    def __call__(
        self, tokens: Int[Array, "batch tokens"], *, seed: Seed | None = None
    ) -> Float[Array, "batch tokens vocabulary"]:
        """The logits of what follows each token, which padding on the right cannot change.

        `seed` turns dropout on.
        """
        x = dropout(self.embedding[...][tokens], self.dropout, fold(seed, 0))
        lengths = jnp.full(len(tokens), tokens.shape[1])
        return self._logits(self.rnn(x, lengths, seed=fold(seed, 1)), fold(seed, 2))

    def initial_state(self, *batch: int) -> tuple[LSTMState, ...]:
        return self.rnn.initial_state(*batch)

    def step(
        self, tokens: Int[Array, "*batch"], state: tuple[LSTMState, ...]
    ) -> tuple[Float[Array, "*batch vocabulary"], tuple[LSTMState, ...]]:
        x, state = self.rnn.step(self.embedding[...][tokens], state)
        return self._logits(x, None), state

    def _logits(self, x: Array, seed: Seed | None) -> Array:
        if self.dense is not None and self.norm is not None:
            x = dropout(jax.nn.leaky_relu(self.norm(self.dense(x))), self.dropout, seed)
        return self.head(x)


def sizes_of(weights: Mapping[str, Any]) -> dict[str, int]:
    vocabulary, embedding = weights["embedding"].shape
    kernel = "rnn.layers.{}.0.hidden_kernel".format
    return {
        "vocabulary": vocabulary,
        "embedding": embedding,
        "layers": next(layer for layer in itertools.count() if kernel(layer) not in weights),
        "width": len(weights[kernel(0)]),
        "dense_width": len(weights.get("dense.bias", ())),
    }


def skeleton_of(sizes: Mapping[str, int], dtype: DTypeLike = jnp.float32) -> Skeleton:
    return Skeleton(lambda _: LanguageModel(**sizes, dtype=dtype, init=Initialiser(jnp.uint32(0))))


def from_weights(weights: Any, dtype: DTypeLike) -> LanguageModel | None:
    """The model that the weights' shapes describe, if there are any."""
    return skeleton_of(sizes_of(weights), dtype).bind(weights) if weights else None
