"""The log-mel filterbank, computed on the device."""

from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.reading import SAMPLE_RATE

RANGE_DB = 80.0
"""How far below an utterance's peak the relative floor lies."""
FIXED_FLOOR_DB = -80.0
"""The causal floor, at about the rounding noise of 16-bit audio."""
MIN_POWER = 1e-10

Count = TypeVar("Count", int, Array, np.ndarray)


def length_mask(lengths: Int[Array, " batch"], steps: int) -> Bool[Array, "batch steps"]:
    return jnp.arange(steps) < lengths[:, None]


@dataclass(frozen=True)
class Filterbank:
    """Sizes are in samples. With `fixed_floor`, a frame depends on its window alone."""

    mels: int = 80
    window: int = 400
    hop: int = 160
    fixed_floor: bool = False
    subsampling: int = 4
    """The feature frames that an encoder makes one frame of."""

    @property
    def stride(self) -> int:
        """The samples from one encoder frame to the next."""
        return self.subsampling * self.hop

    def frames(self, samples: Count) -> Count:
        return samples // self.hop + 1

    def encoded(self, frames: Count) -> Count:
        """The encoder frames that so many feature frames give."""
        return (frames + self.subsampling - 1) // self.subsampling

    def __call__(
        self, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> Float[Array, "batch frames mels"]:
        """Centred frames of rows that hold `samples` samples each."""
        audio = jnp.where(length_mask(samples, audio.shape[1]), audio, 0)
        left = self.window // 2
        decibels = self.decibels(jnp.pad(audio, ((0, 0), (left, self.window - left))))
        if self.fixed_floor:
            return decibels
        real = length_mask(self.frames(samples), decibels.shape[1])[..., None]
        peak = jnp.where(real, decibels, -jnp.inf).max((1, 2), keepdims=True)
        return jnp.maximum(decibels, peak - RANGE_DB)

    def decibels(self, audio: Float[Array, "batch samples"]) -> Float[Array, "batch frames mels"]:
        """One frame for each whole window, with neither padding nor the relative floor."""
        hamming = np.hamming(self.window + 1)[:-1].astype(np.float32)
        spectrum = jnp.fft.rfft(self._windows(audio) * hamming)
        power = jnp.square(spectrum.real) + jnp.square(spectrum.imag)
        # TF32 here would flip target codes.
        mel = jnp.matmul(power, self._filters(), precision="highest")
        decibels = 10 * jnp.log10(jnp.maximum(mel, MIN_POWER))
        return jnp.maximum(decibels, FIXED_FLOOR_DB) if self.fixed_floor else decibels

    def _windows(self, audio: Float[Array, "batch samples"]) -> Float[Array, "batch frames window"]:
        # Shifted views of whole hops, which are cheaper than a gather.
        frames = (audio.shape[1] - self.window) // self.hop + 1
        spanned = -(-self.window // self.hop)
        needed = (frames + spanned - 1) * self.hop
        audio = jnp.pad(audio, ((0, 0), (0, max(0, needed - audio.shape[1]))))[:, :needed]
        hops = audio.reshape(len(audio), -1, self.hop)
        joined = jnp.concatenate([hops[:, i : i + frames] for i in range(spanned)], axis=-1)
        return joined[..., : self.window]

    def _filters(self) -> Float[np.ndarray, "bins mels"]:
        nyquist = SAMPLE_RATE / 2
        hertz = 700 * ((1 + nyquist / 700) ** np.linspace(0, 1, self.mels + 2) - 1)
        bins = np.fft.rfftfreq(self.window, 1 / SAMPLE_RATE)[:, None]
        # As in SpeechBrain, a triangle's left width serves both of its sides.
        centres, widths = hertz[1:-1], np.diff(hertz)[:-1]
        return np.maximum(0, 1 - np.abs(bins - centres) / widths).astype(np.float32)
