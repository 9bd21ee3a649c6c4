"""Linear and normalising layers, initialised as the recipe's are."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from bestrq_jax.models.hashing import Seed, derive, random_normal, random_signed
from bestrq_jax.models.primitives import AXIS, project

KEPT = "kept"
"""Names the results that the backward pass keeps. It recomputes the cheap ones between them."""


class Initialiser:
    """Draws a model's first weights, each tensor from its own seed."""

    def __init__(self, seed: Seed) -> None:
        self._seed, self._drawn = seed, 0

    def seed(self) -> Seed:
        self._drawn += 1
        return derive(self._seed, self._drawn)

    def torch_uniform(self, shape: tuple[int, ...], fan_in: int) -> nnx.Param:
        return nnx.Param(random_signed(self.seed(), shape) / math.sqrt(fan_in))

    def xavier_normal(self, shape: tuple[int, ...], fans: int) -> nnx.Param:
        return nnx.Param(math.sqrt(2 / fans) * random_normal(self.seed(), shape))


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        xavier: bool = True,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        shape = (inputs, outputs)
        self.dtype = dtype
        self.kernel = (
            init.xavier_normal(shape, sum(shape)) if xavier else init.torch_uniform(shape, inputs)
        )
        self.bias = init.torch_uniform((outputs,), inputs) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = checkpoint_name(project(x, self.kernel[...], self.dtype), KEPT)
        return y if self.bias is None else y + self.bias[...]


class LayerNorm(nnx.Module):
    """Normalises over the last axis, which holds all the elements of `shape`."""

    def __init__(self, *shape: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(shape))
        self.bias = nnx.Param(jnp.zeros(shape))

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return _standardise(x, self.epsilon) * self.scale[...].ravel() + self.bias[...].ravel()


class BatchNorm(nnx.Module):
    """Normalises each channel. Padding and filler rows stay out of its statistics."""

    def __init__(self, channels: int, *, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        self.momentum, self.epsilon = momentum, epsilon
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.variance = nnx.BatchStat(jnp.ones(channels))

    def __call__(
        self, x: Float[Array, "*batch channels"], real: Bool[Array, "*batch"], *, training: bool
    ) -> Float[Array, "*batch channels"]:
        """In training, the statistics are those of this call on all the devices along `AXIS`."""
        mean, variance = self.mean[...], self.variance[...]
        if training:
            count = lax.psum(real.sum(dtype=jnp.float32), AXIS)

            def average(values: Array) -> Array:
                total = jnp.where(real[..., None], values, 0).reshape(-1, x.shape[-1]).sum(0)
                return lax.psum(total, AXIS) / jnp.maximum(count, 1)

            mean = average(x)
            variance = average(jnp.square(x - mean))
            self.track(count, mean, variance)
        return (x - mean) * (lax.rsqrt(variance + self.epsilon) * self.scale[...]) + self.bias[...]

    def track(self, count: Array, mean: Array, variance: Array) -> None:
        """Moves the running statistics towards those of `count` values."""
        # One value has no variance, and would pull the running one towards zero.
        share = jnp.where(count > 1, self.momentum, 0)
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        self.mean[...] += share * (mean - self.mean[...])
        self.variance[...] += share * (unbiased - self.variance[...])


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _standardise(x: Array, epsilon: float) -> Array:
    return _standardise_forward(x, epsilon)[0]


def _standardise_forward(x: Array, epsilon: float) -> tuple[Array, tuple[Array, Array]]:
    centred = x - x.mean(-1, keepdims=True)
    inverse = lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    standard, inverse = checkpoint_name((centred * inverse, inverse), KEPT)
    return standard, (standard, inverse)


def _standardise_backward(epsilon: float, saved: tuple[Array, Array], g: Array) -> tuple[Array]:
    standard, inverse = saved
    along = (g * standard).mean(-1, keepdims=True)
    return (inverse * (g - g.mean(-1, keepdims=True) - standard * along),)


_standardise.defvjp(_standardise_forward, _standardise_backward)
