"""How close audio is to the clean speech. A measure that is undefined for it is None."""

import warnings

import numpy as np
from jaxtyping import Float

from bestrq_jax.audio.reading import SAMPLE_RATE

Wave = Float[np.ndarray, " samples"]

_MOST_DECIBELS = 80
# STOI compares stretches of 384 ms.
_STOI_SAMPLES = SAMPLE_RATE * 384 // 1000


def si_sdr(clean: Wave, audio: Wave) -> float | None:
    """The scale-invariant signal-to-distortion ratio, from -80 dB for silence to 80 for a copy."""
    clean, audio = (x - x.mean(dtype=np.float64) for x in (clean, audio))
    if not clean.any():
        return None
    energy = float(np.square(audio).sum())
    share = float((audio * clean).sum() ** 2 / np.square(clean).sum()) / (energy or 1)
    least = 10 ** (-_MOST_DECIBELS / 10)
    share = np.clip(share, least, 1 - least)
    return float(10 * np.log10(share / (1 - share)))


def stoi(clean: Wave, audio: Wave) -> float | None:
    """Short-time objective intelligibility, for clips with about 0.4 s of speech or more."""
    if len(clean) < _STOI_SAMPLES or not clean.any():
        return None
    # It imports SciPy, which takes a second.
    import pystoi

    with warnings.catch_warnings():
        # It would warn, and return a score of almost 0.
        warnings.filterwarnings("error", "Not enough STFT frames", RuntimeWarning)
        try:
            return float(pystoi.stoi(clean, audio, SAMPLE_RATE))
        except RuntimeWarning:
            return None
