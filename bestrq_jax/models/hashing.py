"""Random numbers from an integer hash of each element's index and one seed word.

Unlike `jax.random`, these fuse into the operation that uses them, so they are cheap to
compile and to recompute.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

Seed = UInt32[Array, ""]

_GOLDEN = np.uint32(0x9E3779B9)


def mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which every input bit moves every output bit: MurmurHash3's last step."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def derive(seed: Seed, salt: int | Array) -> Seed:
    """An unrelated seed."""
    return mix(seed + (jnp.uint32(salt) + 1) * _GOLDEN)


def fold(seed: Seed | None, salt: int | Array) -> Seed | None:
    """`derive` for dropout, which a seed of None turns off."""
    return None if seed is None else derive(seed, salt)


def random_bits(seed: UInt32[Array, "..."], shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """A longer first axis extends the result and leaves its start as it was."""
    return mix(seed + lax.iota(jnp.uint32, math.prod(shape)) * _GOLDEN).reshape(shape)


def random_signed(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Uniform between -1 and 1."""
    # Two seeds' bits are one sequence from two starts; mixing again makes them unrelated.
    bits = mix(random_bits(seed, shape) ^ seed)
    # Odd multiples of 2**-23 are exact in fp32 and never reach either end.
    return ((bits >> 8) | 1).astype(jnp.int32).astype(jnp.float32) * 2.0**-23 - 1


def random_normal(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return math.sqrt(2) * lax.erf_inv(random_signed(seed, shape))


def chance(seed: Seed, probability: float, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    return random_bits(seed, shape) < np.uint32(probability * 2**32)


def dropout(x: Float[Array, "..."], rate: float, seed: Seed | None) -> Float[Array, "..."]:
    if seed is None or rate == 0:
        return x
    return jnp.where(chance(seed, rate, x.shape), 0, x * (1 / (1 - rate)))
