"""Two 3 x 3 convolutions of stride 2, which take four feature frames to one encoder frame.

Both are written as products, which XLA runs faster. Each row is reflected at its own ends.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, LayerNorm
from bestrq_jax.models.primitives import matmul, project

SUBSAMPLING = 4


class FrontEndState(NamedTuple):
    started: Bool[Array, ""]
    before: Float[Array, "batch 4 mels"]


class ConvBlock(nnx.Module):
    def __init__(self, freq: int, inputs: int, outputs: int, init: Initialiser) -> None:
        self.kernel = init.torch_uniform((3, 3, inputs, outputs), 9 * inputs)
        self.bias = init.torch_uniform((outputs,), 9 * inputs)
        self.norm = LayerNorm(freq, outputs)

    def activate(self, convolved: Float[Array, "*frames freq*outputs"]) -> Array:
        bias = jnp.broadcast_to(self.bias[...], self.norm.bias.shape).ravel()
        return jax.nn.leaky_relu(self.norm(convolved + bias))


class FrontEnd(nnx.Module):
    def __init__(
        self,
        *,
        mels: int,
        channels: tuple[int, int],
        dropout: float,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        self.mels, self.dropout, self.dtype = mels, dropout, dtype
        self.outputs = mels // 4 * channels[1]
        self.first = ConvBlock(mels // 2, 1, channels[0], init)
        self.second = ConvBlock(mels // 4, *channels, init)

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        seed: Seed | None = None,
        state: FrontEndState | None = None,
    ) -> tuple[Float[Array, "batch time/4 outputs"], FrontEndState]:
        batch = len(features)
        patches = _patches(features, frames, state or self.initial_state(batch))
        x = project(patches, self.first.kernel[...].reshape(9, -1), self.dtype)
        x = self.first.activate(x.reshape(-1, self.first.norm.bias.size))
        x = self._second_convolution(dropout(x, self.dropout, fold(seed, 0)), batch)
        x = dropout(self.second.activate(x), self.dropout, fold(seed, 1))
        return x, FrontEndState(jnp.array(True), features[:, -SUBSAMPLING:])

    def initial_state(self, batch: int) -> FrontEndState:
        return FrontEndState(jnp.array(False), jnp.zeros((batch, SUBSAMPLING, self.mels)))

    def _second_convolution(self, x: Array, batch: int) -> Float[Array, "batch time/4 outputs"]:
        # Patches would be larger than this wide input. Instead each pair of bins is read once, and
        # gives its part of four outputs: its own, and the next in time, in frequency and in both.
        _, _, inputs, outputs = self.second.kernel.shape
        kernel = jnp.pad(self.second.kernel[...], ((1, 0), (1, 0), (0, 0), (0, 0)))
        kernel = kernel.reshape(2, 2, 2, 2, inputs, outputs).transpose(1, 3, 4, 0, 2, 5)
        parts = matmul(x.reshape(2, -1, 2 * inputs), kernel.reshape(2, 2 * inputs, -1), self.dtype)
        parts = (parts[0] + parts[1]).reshape(batch, -1, self.mels // 4, 4 * outputs)
        by_time = parts[:, :-1, :, : 2 * outputs] + parts[:, 1:, :, 2 * outputs :]
        higher, own = jnp.split(by_time, 2, axis=-1)
        # Bin -1 reflects to bin 1, so the lowest pair stands in for the one below it.
        from_below = jnp.concatenate([higher[:, :, :1], higher[:, :, :-1]], axis=2)
        return (own + from_below).reshape(batch, -1, self.outputs)


def _patches(
    features: Float[Array, "batch time mels"], frames: Int[Array, " batch"], state: FrontEndState
) -> Float[Array, "2 batch time/4+1 mels/2 9"]:
    """The first convolution's inputs, for its even frames and its odd ones, from frame -2 on."""
    batch, time, mels = features.shape
    frames = frames[:, None, None]

    def reflected(index: Array, length: Array) -> Array:
        index = jnp.where(state.started, index, jnp.abs(index))
        index = jnp.where(index >= length, 2 * length - 2 - index, index)
        return jnp.maximum(index, jnp.where(state.started, -SUBSAMPLING, 0))

    halved = jnp.arange(-2, time // 2).reshape(-1, 2).T[:, None, :, None]
    read = reflected(2 * reflected(halved, (frames + 1) // 2) + jnp.arange(-1, 2), frames)
    joined = jnp.concatenate([state.before, features], axis=1)
    joined = jnp.pad(joined, ((0, 0), (0, 0), (1, 0)), mode="reflect")
    bins = jnp.stack([joined[..., tap : tap + mels : 2] for tap in range(3)], axis=-1)
    taps = bins[jnp.arange(batch)[:, None, None], read + SUBSAMPLING]
    return taps.swapaxes(3, 4).reshape(2, batch, -1, mels // 2, 9)
