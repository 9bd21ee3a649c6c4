"""The parts of augmentation that run on the host: resampling, codecs and filter design."""

import io
from collections.abc import Iterable

import numpy as np
import soundfile

from bestrq_jax.audio.reading import SAMPLE_RATE

CODECS = {"mulaw": ("WAV", "ULAW"), "mp3": ("MP3", "MPEG_LAYER_III"), "opus": ("OGG", "OPUS")}
NOTCH_TAPS = 101
RESPONSE_LEAD = SAMPLE_RATE // 20
"""Where an aligned response has its peak."""


def samples_at_speed(samples: int, percent: int) -> int:
    return -(-100 * samples // percent)


def change_speed(audio: np.ndarray, percent: int) -> np.ndarray:
    if percent == 100:
        return audio

    import soxr

    return _fit(soxr.resample(audio, percent, 100), samples_at_speed(len(audio), percent))


def through_codec(audio: np.ndarray, codec: str) -> np.ndarray:
    """Encoded and decoded again, in step with the input."""
    # Opus decodes silence to a tiny offset, which a later change of amplitude would blow up.
    if not audio.any():
        return audio
    container, encoding = CODECS[codec]
    # Encoders take nothing beyond full scale.
    scale = max(1.0, float(np.abs(audio).max()))
    file = io.BytesIO()
    soundfile.write(file, audio / scale, SAMPLE_RATE, encoding, format=container)
    file.seek(0)
    return _fit(soundfile.read(file, dtype="float32")[0], len(audio)) * scale


def notch_taps(starts: Iterable[float], width: float) -> np.ndarray:
    """A centred filter that removes `width` above each start, in units of 3 radians a sample."""
    lags = np.arange(NOTCH_TAPS) - NOTCH_TAPS // 2
    window, impulse = np.blackman(NOTCH_TAPS + 1)[:-1], (lags == 0).astype(float)

    def low_pass(edge: float) -> np.ndarray:
        taps = np.sinc(3 * edge * lags / np.pi) * window
        return taps / taps.sum()

    cascade = impulse
    for start in starts:
        cascade = np.convolve(cascade, low_pass(start) + impulse - low_pass(start + width), "same")
    return cascade.astype(np.float32)


def align_response(response: np.ndarray, taps: int) -> np.ndarray:
    """`taps` samples of a room's response, scaled and moved to peak at +1 at `RESPONSE_LEAD`."""
    peak = int(np.abs(response).argmax())
    return _fit(np.pad(response, (RESPONSE_LEAD, 0))[peak:], taps) / response[peak]


def _fit(audio: np.ndarray, samples: int) -> np.ndarray:
    return np.pad(audio[:samples], (0, max(0, samples - len(audio))))
