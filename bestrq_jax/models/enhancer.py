"""Enhancement by a mask on the compressed spectrum, from bidirectional LSTMs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.audio.stft import STFT, Audio, Spectrum
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.recurrent import LSTM

Features = Float[Array, "batch frames bins"]

_LEAST_POWER = 1e-14
# 30 dB down. Rows that are that good already would otherwise take all the gradient.
_NEGLIGIBLE_ERROR = 1e-3
# The mask has no bound, and the square of what a larger feature expands to would overflow.
_LARGEST_FEATURE = 30.0


class Enhanced(NamedTuple):
    audio: Audio
    features: Features
    top_gain: Float[Array, "batch frames"]
    """The share of the top octave's amplitude that each frame keeps, at most 1."""


class Enhancer(nnx.Module):
    def __init__(
        self,
        *,
        stft: STFT,
        layers: int = 2,
        width: int = 256,
        projection: int = 128,
        dropout: float = 0.0,
        first_mask: float = 0.0,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        """An untrained model's mask lies around `first_mask`."""
        self.stft, self.dropout = stft, dropout
        init = Initialiser(jax.random.bits(rngs.params()))
        sizes = [stft.bins, *[projection] * (layers - 1)]
        self.lstms = nnx.List(
            LSTM(inputs, width, bidirectional=True, dtype=dtype, init=init) for inputs in sizes
        )
        self.linears = nnx.List(
            Linear(2 * width, outputs, xavier=False, dtype=dtype, init=init)
            for outputs in [*sizes[1:], stft.bins]
        )
        bias = self.linears[-1].bias
        assert bias is not None
        bias[...] += first_mask

    def features(self, audio: Audio) -> Features:
        return jnp.log1p(_magnitude(self.stft(audio)))

    def __call__(
        self, features: Features, samples: Int[Array, " batch"], seed: Seed | None = None
    ) -> Features:
        """The masked features of rows that hold `samples` samples each."""
        x, frames = features, self.stft.frames(samples)
        for index, (lstm, linear) in enumerate(zip(self.lstms, self.linears, strict=True)):
            x = linear(dropout(lstm(x, frames), self.dropout, fold(seed, index)))
        return jax.nn.relu(x) * features

    def enhance(
        self, audio: Audio, samples: Int[Array, " batch"], seed: Seed | None = None
    ) -> Enhanced:
        """Keeps the phase and the level. Rows must be zero past their ends."""
        spectrum = self.stft(audio)
        before = _magnitude(spectrum)
        features = self(jnp.log1p(before), samples, seed)
        after = jnp.expm1(jnp.minimum(features, _LARGEST_FEATURE))
        # A gain in place of a phase, which silence does not have.
        gain = after / before
        changed = jax.lax.complex(spectrum.real * gain, spectrum.imag * gain)
        kept, given = (jnp.square(x[..., self.stft.bins // 2 :]).sum(-1) for x in (after, before))
        top_gain = jnp.minimum(jnp.sqrt(kept / given), 1)
        return Enhanced(self.stft.inverse(changed, samples, audio.shape[1]), features, top_gain)

    def feature_error(
        self, features: Features, clean: Audio, samples: Int[Array, " batch"]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The sum over real frames of the mean squared error, and their number."""
        real = length_mask(self.stft.frames(samples), features.shape[1])
        errors = jnp.square(features - self.features(clean)).mean(-1)
        return jnp.where(real, errors, 0).sum(), real.sum(dtype=jnp.float32)


def waveform_error(audio: Audio, clean: Audio, noisy: Audio) -> Float[Array, " batch"]:
    """Each row's error in decibels against its input, so that quiet rows count as loud ones do."""
    error, given = (jnp.square(x).sum(-1) + _LEAST_POWER for x in (audio - clean, noisy))
    return 10 * jnp.log10(error / given + _NEGLIGIBLE_ERROR)


def _magnitude(spectrum: Spectrum) -> Features:
    return jnp.sqrt(jnp.square(spectrum.real) + jnp.square(spectrum.imag) + _LEAST_POWER)
