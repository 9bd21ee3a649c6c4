"""Linear and normalising layers, initialised as the recipe's are."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bestrq_jax.models.primitives import project

KEPT = "kept"
"""Names the results that the backward pass keeps. It recomputes the cheap ones between them."""


def torch_uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan_in: int) -> nnx.Param:
    bound = 1 / math.sqrt(fan_in)
    return nnx.Param(jax.random.uniform(rngs.params(), shape, minval=-bound, maxval=bound))


def xavier_normal(rngs: nnx.Rngs, shape: tuple[int, ...], fans: int) -> nnx.Param:
    return nnx.Param(math.sqrt(2 / fans) * jax.random.normal(rngs.params(), shape))


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        xavier: bool = True,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (inputs, outputs)
        self.dtype = dtype
        self.kernel = (
            xavier_normal(rngs, shape, sum(shape)) if xavier else torch_uniform(rngs, shape, inputs)
        )
        self.bias = torch_uniform(rngs, (outputs,), inputs) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = checkpoint_name(project(x, self.kernel[...], self.dtype), KEPT)
        return y if self.bias is None else y + self.bias[...]


class LayerNorm(nnx.Module):
    """Normalises jointly over the last axes, whose sizes are `shape`."""

    def __init__(self, *shape: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(shape))
        self.bias = nnx.Param(jnp.zeros(shape))

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        scale, bias = self.scale[...].ravel(), self.bias[...].ravel()
        return _layer_norm(x.reshape(-1, len(scale)), scale, bias, self.epsilon).reshape(x.shape)


def _layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    centred = x - checkpoint_name(x.mean(-1, keepdims=True), KEPT)
    variance = checkpoint_name(jnp.square(centred).mean(-1, keepdims=True), KEPT)
    return centred * lax.rsqrt(variance + epsilon) * scale + bias
