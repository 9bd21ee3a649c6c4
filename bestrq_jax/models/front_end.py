"""Two convolutions that take four feature frames to one encoder frame."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.models.convolutions import halving_conv
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import LayerNorm, torch_uniform

SUBSAMPLING = 4


class BlockState(NamedTuple):
    started: Bool[Array, ""]
    last_frame: Float[Array, "batch 1 freq channels"]


class ConvBlock(nnx.Module):
    def __init__(
        self, freq: int, inputs: int, outputs: int, *, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.frame_shape = (freq, inputs)
        self.dtype = dtype
        self.kernel = torch_uniform(rngs, (3, 3, inputs, outputs), 9 * inputs)
        self.bias = torch_uniform(rngs, (outputs,), 9 * inputs)
        self.norm = LayerNorm(freq // 2, outputs)

    def __call__(
        self,
        x: Float[Array, "batch time freq inputs"],
        frames: Int[Array, " batch"] | None,
        state: BlockState | None,
    ) -> tuple[Float[Array, "batch time/2 freq/2 outputs"], BlockState | None]:
        if frames is not None:
            x = _reflect_end(x, frames, state)
        if state is None:
            y = halving_conv(x, self.kernel[...], self.dtype)
        else:
            before = jnp.where(state.started, state.last_frame, x[:, 1:2])
            joined = jnp.concatenate([before, before, x], axis=1)
            y = halving_conv(joined, self.kernel[...], self.dtype)[:, 1:]
            state = BlockState(jnp.array(True), x[:, -1:])
        return jax.nn.leaky_relu(self.norm(y + self.bias[...])), state

    def initial_state(self, batch: int) -> BlockState:
        return BlockState(jnp.array(False), jnp.zeros((batch, 1, *self.frame_shape)))


def _reflect_end(x: Array, frames: Array, state: BlockState | None) -> Array:
    """Puts each row's own reflection after its last frame, in place of the batch's padding."""
    ends = frames[:, None, None, None]
    mirrored = jnp.take_along_axis(x, jnp.maximum(ends - 2, 0), axis=1)
    if state is not None:
        mirrored = jnp.where(state.started & (ends == 1), state.last_frame, mirrored)
    return jnp.where(jnp.arange(x.shape[1])[:, None, None] == ends, mirrored, x)


FrontEndState = tuple[BlockState, BlockState]


class FrontEnd(nnx.Module):
    def __init__(
        self,
        *,
        mels: int,
        channels: tuple[int, int],
        dropout: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.dropout = dropout
        self.outputs = mels // 4 * channels[1]
        self.first = ConvBlock(mels, 1, channels[0], dtype=dtype, rngs=rngs)
        self.second = ConvBlock(mels // 2, *channels, dtype=dtype, rngs=rngs)

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"] | None,
        seed: Seed | None = None,
        state: FrontEndState | None = None,
    ) -> tuple[Float[Array, "batch time/4 outputs"], FrontEndState | None]:
        """`frames` may be None where every length is a multiple of four, as no end is then read."""
        first, second = state or (None, None)
        x, first = self.first(features[..., None], frames, first)
        x = dropout(x, self.dropout, fold(seed, 0))
        x, second = self.second(x, None if frames is None else (frames + 1) // 2, second)
        x = dropout(x, self.dropout, fold(seed, 1))
        return x.reshape(*x.shape[:2], -1), (first, second) if first and second else None

    def initial_state(self, batch: int) -> FrontEndState:
        return self.first.initial_state(batch), self.second.initial_state(batch)
