"""BEST-RQ's targets: a frozen random projection, then the nearest of some random codes."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bestrq_jax.models.primitives import argmax


class Frozen(nnx.Variable):
    """Drawn once, saved with the weights, and never trained."""


class Quantizer(nnx.Module):
    def __init__(self, inputs: int, *, codes: int, code_size: int, rngs: nnx.Rngs) -> None:
        xavier = jax.nn.initializers.xavier_uniform()
        self.projection = Frozen(xavier(rngs.params(), (inputs, code_size)))
        rows = jax.random.normal(rngs.params(), (codes, code_size))
        self.codebook = Frozen(rows / jnp.linalg.norm(rows, axis=1, keepdims=True))

    def __call__(self, stacked: Float[Array, "*batch inputs"]) -> Int[Array, "*batch"]:
        # Codes have unit length, so the nearest has the largest product, at any length of input.
        # TF32 would flip some.
        projected = jnp.matmul(stacked, self.projection[...], precision="highest")
        return argmax(jnp.matmul(projected, self.codebook[...].T, precision="highest"))
