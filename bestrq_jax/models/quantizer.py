"""BEST-RQ's targets: a frozen random projection, then the nearest of some random codes."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bestrq_jax.models.hashing import random_normal, random_signed
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import product


class Frozen(nnx.Variable):
    """Drawn once, saved with the weights, and never trained."""


class Codebook(NamedTuple):
    projection: Float[Array, "*books inputs size"]
    codes: Float[Array, "*books codes size"]

    def similarities(self, stacked: Float[Array, "frames inputs"]) -> Float[Array, "frames codes"]:
        """Cosines. The largest is the nearest code's."""
        projected = product(stacked, self.projection)
        length = jnp.linalg.norm(projected, axis=-1, keepdims=True)
        return product(projected / jnp.maximum(length, 1e-12), self.codes.T)


class Quantizer(nnx.Module):
    """The arrays of several codebooks lie end to end, so that one has the recipe's shapes."""

    def __init__(
        self, inputs: int, *, codebooks: int, codes: int, code_size: int, init: Initialiser
    ) -> None:
        self.count, xavier = codebooks, math.sqrt(6 / (inputs + code_size))
        uniform = random_signed(init.seed(), (codebooks * inputs, code_size))
        rows = random_normal(init.seed(), (codebooks * codes, code_size))
        self.projection = Frozen(xavier * uniform)
        self.codebook = Frozen(rows / jnp.linalg.norm(rows, axis=1, keepdims=True))

    def codebooks(self) -> Codebook:
        """Stacked on a first axis."""
        arrays = self.projection[...], self.codebook[...]
        return Codebook(*(x.reshape(self.count, -1, x.shape[1]) for x in arrays))
