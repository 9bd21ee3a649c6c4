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
    x = lax.mul(_shift_in(x, 16), np.uint32(0x85EBCA6B))
    x = lax.mul(_shift_in(x, 13), np.uint32(0xC2B2AE35))
    return _shift_in(x, 16)


def _shift_in(x: Array, bits: int) -> Array:
    # Operators would each be traced anew for every shape, which takes much of a model's start-up.
    return lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(bits)))


def derive(seed: Seed, salt: int | Array) -> Seed:
    """An unrelated seed."""
    return bits_at(seed, lax.add(lax.convert_element_type(salt, np.uint32), np.uint32(1)))


def fold(seed: Seed | None, salt: int | Array) -> Seed | None:
    """`derive` for dropout, which a seed of None turns off."""
    return None if seed is None else derive(seed, salt)


def random_bits(seed: UInt32[Array, "..."], shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """A longer first axis extends the result and leaves its start as it was."""
    return bits_at(seed, lax.iota(jnp.uint32, math.prod(shape))).reshape(shape)


def bits_at(seed: UInt32[Array, "..."], index: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    return mix(lax.add(seed, lax.mul(index, _GOLDEN)))


def random_signed(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Uniform between -1 and 1."""
    # Two seeds' bits are one sequence from two starts; mixing again makes them unrelated.
    bits = mix(lax.bitwise_xor(random_bits(seed, shape), seed))
    # Odd multiples of 2**-23 are exact in fp32 and never reach either end.
    odd = lax.bitwise_or(lax.shift_right_logical(bits, np.uint32(8)), np.uint32(1))
    scaled = lax.mul(odd.astype(jnp.int32).astype(jnp.float32), np.float32(2.0**-23))
    return lax.sub(scaled, np.float32(1))


def random_normal(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return lax.mul(np.float32(math.sqrt(2)), lax.erf_inv(random_signed(seed, shape)))


def chance(seed: Seed, probability: float, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    return hits(random_bits(seed, shape), probability)


def hits(bits: UInt32[Array, "..."], probability: float) -> Bool[Array, "..."]:
    return bits < np.uint32(probability * 2**32)


def dropout(x: Float[Array, "..."], rate: float, seed: Seed | None) -> Float[Array, "..."]:
    if seed is None or rate == 0:
        return x
    return jnp.where(chance(seed, rate, x.shape), 0, x * (1 / (1 - rate)))
