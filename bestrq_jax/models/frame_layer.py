"""A frame layer of the x-vector: convolution, activation and batch norm, with its moments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.layers import KEPT, BatchNorm, Initialiser
from bestrq_jax.models.primitives import AXIS
from bestrq_jax.models.tdnn import convolution

_BLOCK_FRAMES = 1700
_KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(KEPT)

Channels = Float[Array, " channels"]


class Moments(NamedTuple):
    """Of each row's real frames."""

    frames: Float[Array, "batch 1"]
    mean: Float[Array, "batch channels"]
    squares: Float[Array, "batch channels"]
    """The summed squares of the distances from the mean."""

    @classmethod
    def of(cls, x: Float[Array, "batch time channels"], frames: Int[Array, " batch"]) -> "Moments":
        real, count = length_mask(frames, x.shape[1])[..., None], frames[:, None].astype(x.dtype)
        x = jnp.where(real, x, 0)
        mean = x.sum(1) / jnp.maximum(count, 1)
        # The gradient through this mean is zero, and would cost a pass over the frames.
        centred = jnp.where(real, x - lax.stop_gradient(mean)[:, None], 0)
        return cls(count, mean, jnp.square(centred).sum(1))


class FoldedNorm(BatchNorm):
    """A batch norm that gives its scale and shift, for the next layer to take into its weights."""

    def affine(self, batch: Moments | None) -> tuple[Channels, Channels]:
        """In training, `batch` is this device's part of the call."""
        mean, variance = self.mean[...], self.variance[...]
        if batch is not None:
            count, total = lax.psum((batch.frames.sum(), (batch.frames * batch.mean).sum(0)), AXIS)
            mean = total / jnp.maximum(count, 1)
            squares = batch.squares + batch.frames * jnp.square(batch.mean - mean)
            variance = lax.psum(squares.sum(0), AXIS) / jnp.maximum(count, 1)
            self.track(count, mean, variance)
        scale = lax.rsqrt(variance + self.epsilon) * self.scale[...]
        return scale, self.bias[...] - mean * scale


class FrameLayer(nnx.Module):
    def __init__(
        self, taps: int, inputs: int, outputs: int, dilation: int, init: Initialiser
    ) -> None:
        self.dilation = dilation
        self.kernel = init.torch_uniform((taps, inputs, outputs), taps * inputs)
        self.bias = init.torch_uniform((outputs,), taps * inputs)
        self.norm = FoldedNorm(outputs)

    def __call__(
        self,
        x: Float[Array, "batch time inputs"],
        frames: Int[Array, " batch"],
        norm: tuple[Channels, Channels] | None,
        dtype: DTypeLike,
    ) -> tuple[Float[Array, "batch time outputs"], Moments]:
        """Frames before their activation, and the moments after it.

        Given the `norm` of the layer below, this one applies that layer's activation and norm.
        """
        kernel, bias = self.kernel[...], self.bias[...]
        if norm:
            # Normalised frames are never written out, as a norm commutes with reflection.
            scale, shift = norm
            kernel, bias = scale[:, None] * kernel, bias + (shift[:, None] * kernel).sum((0, 1))
        on_cpu = jax.default_backend() == "cpu"
        convolve = convolution(kernel, self.dilation, dtype, on_cpu=on_cpu)

        @partial(jax.checkpoint, policy=_KEEP_NAMED, prevent_cse=False)
        def block(x: Array, frames: Array) -> tuple[Array, Moments]:
            y = checkpoint_name(convolve(jax.nn.leaky_relu(x) if norm else x, frames) + bias, KEPT)
            return y, Moments.of(jax.nn.leaky_relu(y), frames)

        return _in_blocks(block, x, frames) if on_cpu else block(x, frames)


def _in_blocks(function: Callable[[Array, Array], Any], x: Array, frames: Array) -> Any:
    """A few rows at a time, so that a layer's arrays stay in a CPU's cache."""
    batch, time, _ = x.shape
    rows = max(n for n in range(1, max(1, _BLOCK_FRAMES // time) + 1) if batch % n == 0)
    if rows == batch:
        return function(x, frames)
    blocks = jax.tree.map(lambda each: each.reshape(-1, rows, *each.shape[1:]), (x, frames))
    results = lax.map(lambda block: function(*block), blocks)
    return jax.tree.map(lambda each: each.reshape(batch, *each.shape[2:]), results)
