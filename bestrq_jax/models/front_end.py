"""Two 3 x 3 convolutions of stride 2, which take four feature frames to one encoder frame.

Each row is reflected at its own ends. The first one's output is by far the model's largest array,
so it is never held: its layer norm is folded into its product, and the second convolution uses it
up for one pair of frequency bins at a time.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, LayerNorm
from bestrq_jax.models.primitives import matmul

SUBSAMPLING = 4
_LEAK = 0.01


class FrontEndState(NamedTuple):
    started: Bool[Array, ""]
    before: Float[Array, "batch 4 mels"]


class ConvBlock(nnx.Module):
    def __init__(self, freq: int, inputs: int, outputs: int, init: Initialiser) -> None:
        self.kernel = init.torch_uniform((3, 3, inputs, outputs), 9 * inputs)
        self.bias = init.torch_uniform((outputs,), 9 * inputs)
        self.norm = LayerNorm(freq, outputs)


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
        batch, pairs = len(features), self.mels // 4
        patches = _patches(features, frames, state or self.initial_state(batch))
        kernels, inputs = _as_one_product(self.first, patches.reshape(9, 2 * pairs, -1))
        # Two frames of two bins give their part of four outputs: their own, and the next in time,
        # in frequency and in both.
        second = jnp.pad(self.second.kernel[...], ((1, 0), (1, 0), (0, 0), (0, 0)))
        second = second.reshape(2, 2, 2, 2, *second.shape[2:]).transpose(0, 2, 5, 3, 4, 1)
        second = second.reshape(4 * self.second.bias.size, -1)

        @partial(jax.checkpoint, prevent_cse=False)
        def parts_of(pair: tuple[Array, Array, Array]) -> Array:
            kernels, inputs, index = pair
            x = matmul(kernels, inputs, jnp.float32).reshape(second.shape[1], -1)
            x = activate(x, self.dropout, fold(seed, index))
            parts = matmul(second, x, self.dtype).reshape(2, 2, -1, *patches.shape[-2:])
            return parts[0, ..., :-1] + parts[1, ..., 1:]

        kernels, inputs = (x.reshape(pairs, 2, *x.shape[1:]) for x in (kernels, inputs))
        higher, own = jnp.unstack(lax.map(parts_of, (kernels, inputs, jnp.arange(pairs))), axis=1)
        # Bin -1 reflects to bin 1, so the lowest pair stands in for the one below it.
        x = own + jnp.concatenate([higher[:1], higher[:-1]]) + self.second.bias[...][:, None, None]
        x = self.second.norm(x.reshape(self.outputs, batch, -1).transpose(1, 2, 0))
        x = activate(x, self.dropout, fold(seed, pairs))
        return x, FrontEndState(jnp.array(True), features[:, -SUBSAMPLING:])

    def initial_state(self, batch: int) -> FrontEndState:
        return FrontEndState(jnp.array(False), jnp.zeros((batch, SUBSAMPLING, self.mels)))


def _as_one_product(
    block: ConvBlock, patches: Float[Array, "9 bins frames"]
) -> tuple[Float[Array, "bins channels 12"], Float[Array, "bins 12 frames"]]:
    """Operands whose product is the block's normalised convolution.

    The output is linear in the patches, so its mean and variance follow from them.
    """
    ones = jnp.ones_like(patches[:1])
    patches = jnp.concatenate([patches, ones])
    kernel = jnp.concatenate([block.kernel[...].reshape(9, -1), block.bias[...][None]])
    centre = kernel.mean(1)
    kernel -= centre[:, None]
    spread = jnp.matmul(kernel, kernel.T, precision="highest") / kernel.shape[1]
    mixed = jnp.tensordot(jnp.vstack([spread, centre]), patches, 1, precision="highest")
    offset = mixed[-1] - mixed[-1].mean(0)
    variance = (jnp.square(offset) + jnp.maximum((mixed[:-1] * patches).sum(0), 0)).mean(0)
    scaled = jnp.concatenate([patches, offset[None]]) * lax.rsqrt(variance + block.norm.epsilon)
    scale, bias = block.norm.scale[...][..., None], block.norm.bias[...][..., None]
    kernels = jnp.concatenate([kernel.T * scale, scale, bias], axis=-1)
    return kernels, jnp.moveaxis(jnp.concatenate([scaled, ones]), 0, 1)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def activate(x: Array, rate: float, seed: Seed | None) -> Array:
    return dropout(jax.nn.leaky_relu(x, _LEAK), rate, seed)


@activate.defjvp
def _activate_jvp(rate: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The result's sign tells the slope, and what was dropped, without drawing again.
    x, seed = primals
    y, kept = activate(x, rate, seed), 1 if seed is None else 1 - rate
    return y, tangents[0] * (jnp.where(y > 0, 1, jnp.where(y < 0, _LEAK, 0)) / kept)


def _patches(
    features: Float[Array, "batch time mels"], frames: Int[Array, " batch"], state: FrontEndState
) -> Float[Array, "9 mels/2 2 batch time/4+1"]:
    """The first convolution's inputs, for its even frames and its odd ones, from frame -2 on."""
    batch, time, mels = features.shape
    frames = frames[:, None]

    def reflected(index: Array, length: Array) -> Array:
        index = jnp.where(state.started, index, jnp.abs(index))
        index = jnp.where(index >= length, 2 * length - 2 - index, index)
        return jnp.maximum(index, jnp.where(state.started, -SUBSAMPLING, 0))

    halved = reflected(jnp.arange(-2, time // 2).reshape(-1, 2).T[:, None], (frames + 1) // 2)
    read = reflected(2 * halved + jnp.arange(-1, 2)[:, None, None, None], frames)
    joined = jnp.concatenate([state.before, features], axis=1)
    joined = jnp.pad(joined, ((0, 0), (0, 0), (1, 0)), mode="reflect")
    rows = jnp.moveaxis(joined[jnp.arange(batch)[:, None], read + SUBSAMPLING], -1, 1)
    taps = jnp.stack([rows[:, tap : tap + mels : 2] for tap in range(3)], axis=1)
    return taps.reshape(9, *taps.shape[2:])
