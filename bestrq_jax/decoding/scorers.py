"""What a beam search adds to the decoder's own scores.

Every array of a scorer's state is (batch, beam, ...), and the search reorders it with the beam.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

END = 0
"""The token that starts a sentence and ends it. It is also the blank of CTC."""

Number = float | Float[Array, ""]


class Step(NamedTuple):
    number: Int[Array, ""]
    """From 1."""
    tokens: Int[Array, "batch beam"]
    """Each hypothesis's last; `END` in the first step."""
    attention: Float[Array, "batch beam time"]
    scores: Float[Array, "batch beam vocabulary"]
    """Of the next token, by the decoder and the scorers before this one."""


class Scorer(NamedTuple):
    weight: Number
    state: Any
    score: Callable[[Step, Any], tuple[Float[Array, "batch beam #vocabulary"], Any]]
    """A score of at most 0 for each next token, and the new state. -inf rules a token out."""


def top_k(x: Float[Array, "rows n"], k: int) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    # Once XLA has merged a later slice into it, a CPU sorts the whole row: a hundred times slower.
    return lax.optimization_barrier(tuple(lax.top_k(x, k)))


def language_model(
    step: Callable[[Int[Array, "batch beam"], Any], tuple[Array, Any]],
    state: Any,
    *,
    weight: Number,
    temperature: Number,
) -> Scorer:
    """`step` maps the last tokens and a state to logits and the next state."""

    def score(now: Step, state: Any) -> tuple[Array, Any]:
        logits, state = step(now.tokens, state)
        return jax.nn.log_softmax(logits / temperature), state

    return Scorer(weight, state, score)


def coverage(batch: int, beam: int, time: int, *, weight: Number, allowed: Number = 0.5) -> Scorer:
    """Penalises the attention that frames have had beyond `allowed`, as a loop gives them."""

    def score(now: Step, attended: Array) -> tuple[Array, Array]:
        attended += now.attention
        return -jnp.maximum(attended - allowed, 0).sum(-1, keepdims=True) / now.number, attended

    return Scorer(weight, jnp.zeros((batch, beam, time)), score)
