"""The loss of predicting codes, taken one codebook at a time.

Each codebook's gradient is taken at once, so its logits are neither kept nor computed again.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.models.primitives import argmax, cross_entropy, matmul
from bestrq_jax.models.quantizer import Codebook


class Objective(NamedTuple):
    dtype: DTypeLike
    kl_weight: float = 0.0
    kl_temperature: float = 1.0
    """Divides the cosines, whose softmax is what the KL term pulls the prediction towards."""


class Heads(NamedTuple):
    kernel: Float[Array, "*books width codes"]
    bias: Float[Array, "*books codes"]


class Wanted(NamedTuple):
    stacked: Float[Array, "frames inputs"]
    """The features to quantise."""
    weight: Float[Array, " frames"]


class Codes(NamedTuple):
    targets: Int[Array, "*books frames"]
    predictions: Int[Array, "*books frames"]


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def code_loss(
    encoded: Float[Array, "frames width"],
    heads: Heads,
    codebooks: Codebook,
    wanted: Wanted,
    objective: Objective,
) -> tuple[Float[Array, ""], Codes]:
    """The weighted sum over frames, as a mean over codebooks."""
    totals, codes = lax.map(
        lambda each: _one(encoded, each[0], each[1], wanted, objective), (heads, codebooks)
    )
    return totals.mean(), codes


def _one(
    encoded: Array, head: Heads, codebook: Codebook, wanted: Wanted, objective: Objective
) -> tuple[Array, Codes]:
    logits = matmul(encoded, head.kernel, objective.dtype) + head.bias
    similarities = codebook.similarities(wanted.stacked)
    targets = argmax(similarities)
    losses = cross_entropy(logits, targets)
    if objective.kl_weight:
        soft = jax.nn.log_softmax(similarities / objective.kl_temperature)
        divergence = (jnp.exp(soft) * (soft - logits)).sum(-1) + jax.nn.logsumexp(logits, axis=-1)
        losses += objective.kl_weight * divergence
    return (losses * wanted.weight).sum(), Codes(targets, argmax(logits))


def _forward(
    encoded: Array, heads: Heads, codebooks: Codebook, wanted: Wanted, objective: Objective
) -> tuple[tuple[Array, Codes], tuple[Array, Heads]]:
    with_gradients = jax.value_and_grad(_one, argnums=(0, 1), has_aux=True)

    def add(so_far: Array, each: tuple[Heads, Codebook]) -> tuple[Array, tuple]:
        result, (of_encoded, of_head) = with_gradients(encoded, *each, wanted, objective)
        return so_far + of_encoded, (result, of_head)

    zeros = jnp.zeros_like(encoded)
    of_encoded, ((totals, codes), of_heads) = lax.scan(add, zeros, (heads, codebooks))
    return (totals.mean(), codes), (of_encoded, of_heads)


def _backward(objective: Objective, gradients: tuple[Array, Heads], g: tuple) -> tuple:
    scale = g[0] / len(gradients[1].bias)
    return *jax.tree.map(lambda x: scale * x, gradients), None, None


code_loss.defvjp(_forward, _backward)
