"""The short-time Fourier transform and its inverse, computed on the device."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.audio.reading import SAMPLE_RATE

Audio = Float[Array, "batch samples"]
Spectrum = Complex[Array, "batch frames bins"]


@dataclass(frozen=True)
class STFT:
    """Centred Hamming windows. Sizes are in samples, and `hop` is at most half of `window`."""

    window: int = 512
    hop: int = 256

    @classmethod
    def of(cls, window_ms: float, hop_ms: float) -> "STFT":
        return cls(*(round(ms * SAMPLE_RATE / 1000) for ms in (window_ms, hop_ms)))

    @property
    def bins(self) -> int:
        return self.window // 2 + 1

    def frames(self, samples: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """A filler row has none."""
        return jnp.where(samples > 0, samples // self.hop + 1, 0)

    def __call__(self, audio: Audio) -> Spectrum:
        """Rows must be zero past their ends."""
        frames, left = audio.shape[1] // self.hop + 1, self.window // 2
        right = (frames + self._spanned) * self.hop - left - audio.shape[1]
        hops = jnp.pad(audio, ((0, 0), (left, right))).reshape(len(audio), -1, self.hop)
        windows = jnp.concatenate([hops[:, i : i + frames] for i in range(self._spanned)], axis=-1)
        return jnp.fft.rfft(windows[..., : self.window] * self._taper)

    def inverse(self, spectrum: Spectrum, samples: Int[Array, " batch"], room: int) -> Audio:
        """Rows of `room` samples, each made of its own frames alone and zero past its end."""
        taper = length_mask(self.frames(samples), spectrum.shape[1])[..., None] * self._taper
        total = self._overlap_add(jnp.fft.irfft(spectrum, self.window) * taper, room)
        weight = self._overlap_add(jnp.square(taper), room)
        return total * jnp.where(length_mask(samples, room), 1 / weight, 0)

    @property
    def _spanned(self) -> int:
        return -(-self.window // self.hop)

    @property
    def _taper(self) -> Float[np.ndarray, " window"]:
        return np.hamming(self.window + 1)[:-1].astype(np.float32)

    def _overlap_add(self, windows: Float[Array, "batch frames window"], room: int) -> Audio:
        # Shifted sums of whole hops, which are cheaper than a scatter.
        spanned = self._spanned
        padded = jnp.pad(windows, ((0, 0), (0, 0), (0, spanned * self.hop - self.window)))
        first, *others = (
            jnp.pad(part, ((0, 0), (i, spanned - 1 - i), (0, 0)))
            for i, part in enumerate(jnp.split(padded, spanned, axis=-1))
        )
        return sum(others, first).reshape(len(windows), -1)[:, self.window // 2 :][:, :room]
