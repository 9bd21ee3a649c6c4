"""The convolutional, recurrent and dense encoder of the sequence-to-sequence recogniser."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.audio.normalisation import Normaliser
from bestrq_jax.errors import UserError
from bestrq_jax.models.convolution import convolve
from bestrq_jax.models.encoder import SpeechEncoder, make_filterbank
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import BatchNorm, Initialiser, LayerNorm, Linear
from bestrq_jax.models.recurrent import LSTM

SIZES = ("mels", "conv_channels", "rnn_layers", "rnn_width", "dense_layers", "dense_width")
"""The keyword arguments that shape the weights."""


class Convolution(nnx.Module):
    """3 x 3, with a norm over frequency and channels."""

    def __init__(
        self, freq: int, inputs: int, outputs: int, dtype: DTypeLike, init: Initialiser
    ) -> None:
        self.dtype = dtype
        self.kernel = init.torch_uniform((3, 3, inputs, outputs), 9 * inputs)
        self.bias = init.torch_uniform((outputs,), 9 * inputs)
        self.norm = LayerNorm(freq, outputs)

    def __call__(
        self, x: Float[Array, "batch time freq inputs"], frames: Int[Array, " batch"]
    ) -> Float[Array, "batch time freq outputs"]:
        y = convolve(x, self.kernel[...], frames, self.dtype)
        bias = jnp.broadcast_to(self.bias[...], y.shape[2:]).ravel()
        return self.norm(y.reshape(-1, len(bias)) + bias).reshape(y.shape)


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, init: Initialiser) -> None:
        self.linear = Linear(inputs, outputs, xavier=False, dtype=dtype, init=init)
        self.norm = BatchNorm(outputs)


class CRDNN(nnx.Module):
    """The defaults are the sizes of SpeechBrain's template. `outputs` is the result's width."""

    def __init__(
        self,
        *,
        mels: int = 40,
        window_ms: float = 25,
        hop_ms: float = 10,
        normalisation: str = "fixed",
        conv_channels: tuple[int, ...] = (128, 256),
        rnn_layers: int = 4,
        rnn_width: int = 1024,
        dense_layers: int = 2,
        dense_width: int = 512,
        dropout: float = 0.15,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        shrink = 2 ** len(conv_channels)
        if mels % shrink:
            raise UserError(
                f"model.mels ({mels}) must be a multiple of {shrink}, "
                "as each of model.conv_channels halves it."
            )
        self.dropout = dropout
        self.filterbank = make_filterbank(
            mels=mels, window_ms=window_ms, hop_ms=hop_ms, floor="peak"
        )
        self.normaliser = Normaliser(mels, fixed=normalisation == "fixed")
        channels = (1, *conv_channels)
        self.blocks = nnx.List(
            nnx.List(Convolution(mels >> index, size, pair[1], dtype, init) for size in pair)
            for index, pair in enumerate(itertools.pairwise(channels))
        )
        self.rnn = LSTM(
            mels // shrink * channels[-1],
            rnn_width,
            layers=rnn_layers,
            bidirectional=True,
            dropout=dropout,
            orthogonal=True,
            dtype=dtype,
            init=init,
        )
        widths = [self.rnn.outputs, *[dense_width] * dense_layers]
        self.dense = nnx.List(Dense(*pair, dtype, init) for pair in itertools.pairwise(widths))
        self.outputs = widths[-1]

    features: Any = SpeechEncoder.features

    @staticmethod
    def lengths(frames: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """Each row's output frames: one for four, at least one for a clip, none for a filler."""
        return jnp.maximum(frames // SUBSAMPLING, jnp.minimum(frames, 1))

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        *,
        seed: Seed | None = None,
    ) -> Float[Array, "batch time/4 outputs"]:
        """`seed` turns on dropout, and the batch norms' training mode, which needs `AXIS`.

        Give a filler row no `frames`, to keep it out of their statistics.
        """
        x = self._convolve(features, frames, fold(seed, 0))
        lengths = self.lengths(frames)
        real = length_mask(lengths, x.shape[1])
        x = self.rnn(x, lengths, seed=fold(seed, 1))
        for index, dense in enumerate(self.dense):
            x = dense.norm(dense.linear(x), real, training=seed is not None)
            x = dropout(jax.nn.leaky_relu(x), self.dropout, fold(seed, 2 + index))
        return x

    def _convolve(self, features: Array, frames: Array, seed: Seed | None) -> Array:
        batch, time, _ = features.shape
        x = jnp.where(length_mask(frames, time)[..., None], features, 0)
        x = jnp.pad(x, ((0, 0), (0, -time % SUBSAMPLING), (0, 0)))[..., None]
        # A clip too short to pool is filled up with the mean frame.
        frames = jnp.maximum(frames, SUBSAMPLING)
        for index, (first, second) in enumerate(self.blocks):
            x = second(jax.nn.leaky_relu(first(x, frames)), frames)
            # The activation and the dropout keep order, so pooling first spares them work.
            x = jax.nn.leaky_relu(_pool_frequency(x))
            x *= dropout(jnp.ones((batch, 1, x.shape[2], 1)), self.dropout, fold(seed, index))
        return x.reshape(batch, x.shape[1] // SUBSAMPLING, SUBSAMPLING, -1).max(2)


def _pool_frequency(x: Float[Array, "*batch freq n"]) -> Float[Array, "*batch freq/2 n"]:
    even, odd = jnp.split(x.reshape(*x.shape[:-2], -1, 2 * x.shape[-1]), 2, axis=-1)
    # The gradient of a maximum would share ties out, at several times the cost.
    return jnp.where(even < odd, odd, even)
