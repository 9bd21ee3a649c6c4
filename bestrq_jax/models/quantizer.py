"""BEST-RQ's targets: a frozen random projection, then the nearest of some random codes."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bestrq_jax.models.hashing import random_normal, random_signed
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import argmax


class Frozen(nnx.Variable):
    """Drawn once, saved with the weights, and never trained."""


class Quantizer(nnx.Module):
    def __init__(self, inputs: int, *, codes: int, code_size: int, init: Initialiser) -> None:
        xavier = math.sqrt(6 / (inputs + code_size))
        self.projection = Frozen(xavier * random_signed(init.seed(), (inputs, code_size)))
        rows = random_normal(init.seed(), (codes, code_size))
        self.codebook = Frozen(rows / jnp.linalg.norm(rows, axis=1, keepdims=True))

    def __call__(self, stacked: Float[Array, "*batch inputs"]) -> Int[Array, "*batch"]:
        # Codes have unit length, so the nearest has the largest product, at any length of input.
        # TF32 would flip some.
        projected = jnp.matmul(stacked, self.projection[...], precision="highest")
        return argmax(jnp.matmul(projected, self.codebook[...].T, precision="highest"))
