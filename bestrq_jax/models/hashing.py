"""Random numbers from an integer hash of each element's index and one seed word.

Unlike `jax.random`, these fuse into the operation that uses them and cost nothing to recompute.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

Seed = UInt32[Array, ""]

_GOLDEN = np.uint32(0x9E3779B9)


def mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which every input bit moves every output bit: MurmurHash3's last step."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(seed: Seed | None, salt: int | Array) -> Seed | None:
    """An unrelated seed. None, which turns dropout off, stays None."""
    return None if seed is None else mix(seed + (jnp.uint32(salt) + 1) * _GOLDEN)


def random_bits(seed: UInt32[Array, "..."], shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """A longer first axis extends the result and leaves its start as it was."""
    index = sum(
        lax.broadcasted_iota(jnp.uint32, shape, axis)
        * np.uint32(math.prod(shape[axis + 1 :]) * int(_GOLDEN) % 2**32)
        for axis in range(len(shape))
    )
    return mix(seed + index)


def random_normal(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "..."]:
    # Odd multiples of 2**-23 are exact in fp32 and never reach ±1.
    uniform = ((random_bits(seed, shape) >> 8) | 1).astype(jnp.float32) * 2.0**-23 - 1
    return math.sqrt(2) * lax.erf_inv(uniform)


def dropout(x: Float[Array, "..."], rate: float, seed: Seed | None) -> Float[Array, "..."]:
    if seed is None or rate == 0:
        return x
    keep = random_bits(seed, x.shape) >= np.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
