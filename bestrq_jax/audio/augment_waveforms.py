"""Augmentations of one waveform, on the device.

Each takes a row that is zero past its `length`, and leaves it so. All are finite on silence.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.augment_host import NOTCH_TAPS, RESPONSE_LEAD

Wave = Float[Array, " samples"]
Length = Int[Array, ""]
Scalar = Float[Array, ""]

LEVELS = {"int8": 127, "int16": 32767, "float16": 0}
"""What `reduce_depth` takes for each depth."""


def reverberate(audio: Wave, length: Length, response: Wave) -> tuple[Wave, Scalar]:
    """Keeps the mean absolute amplitude. Also gives the gain of the direct sound.

    `response` is from `align_response`.
    """
    wet = _convolve(audio, length, response, RESPONSE_LEAD)
    gain = _ratio(jnp.abs(audio).sum(), jnp.abs(wet).sum())
    return gain * wet, gain


def add_noise(audio: Wave, length: Length, noise: Wave, snr: Scalar) -> tuple[Wave, Scalar]:
    """Turns the speech down to make room for the noise. Also gives the speech's gain."""
    noise = trim(noise, length)
    scale = _ratio(jnp.linalg.norm(audio), jnp.linalg.norm(noise))
    share = jnp.where(scale > 0, 1 / (1 + 10 ** (snr / 20)), 0)
    return (1 - share) * audio + share * scale * noise, 1 - share


def drop_bands(audio: Wave, length: Length, taps: Wave) -> Wave:
    """`taps` is from `notch_taps`."""
    return _convolve(audio, length, taps, NOTCH_TAPS // 2)


def drop_spans(
    row: Float[Array, "steps ..."],
    length: Length,
    starts: Int[Array, " spans"],
    sizes: Int[Array, " spans"],
) -> Float[Array, "steps ..."]:
    """Starts are taken modulo `length`, so that they can be drawn without knowing it."""
    steps = jnp.arange(len(row)).reshape(-1, *[1] * (row.ndim - 1))
    # A loop fuses into one pass, where a reduction over the spans would not.
    for start, size in zip(starts % jnp.maximum(length, 1), sizes, strict=True):
        row = jnp.where((start <= steps) & (steps < start + size), 0, row)
    return row


def clip(audio: Wave, length: Length, level: Scalar) -> Wave:
    """Clips at `level` times the peak, and restores the peak."""
    limit = level * jnp.abs(audio).max()
    return _ratio(jnp.clip(audio, -limit, limit), level)


def set_peak(audio: Wave, length: Length, peak: Scalar) -> Wave:
    return audio * _ratio(peak, jnp.abs(audio).max())


def reduce_depth(audio: Wave, length: Length, levels: Int[Array, ""]) -> Wave:
    """Truncates to `levels` steps between zero and the peak; with 0, rounds to float16."""
    step = _ratio(jnp.abs(audio).max(), levels)
    # The margin keeps rounding from costing the peak, and all that was clipped to it, a step.
    whole = jnp.trunc(_ratio(audio, step) * (1 + 2**-21)) * step
    # XLA may drop a cast there and back. Below 2**-14, float16 has a fixed step.
    half = lax.reduce_precision(audio, exponent_bits=5, mantissa_bits=10)
    half = jnp.where(jnp.abs(audio) < 2**-14, jnp.round(audio * 2**24) / 2**24, half)
    return jnp.where(levels > 0, whole, half)


def trim(row: Float[Array, "steps ..."], length: Length) -> Float[Array, "steps ..."]:
    """Zero from `length` on."""
    return jnp.where(jnp.arange(len(row)).reshape(-1, *[1] * (row.ndim - 1)) < length, row, 0)


def _convolve(audio: Wave, length: Length, taps: Wave, lead: int) -> Wave:
    """Linear convolution, with `taps[lead]` at lag 0."""
    # Overlap-add, so that the transform's size depends on the filter and not on the padding.
    block = 1 << (len(taps) - 1).bit_length()
    blocks = jnp.pad(audio, (0, lead + -(len(audio) + lead) % block)).reshape(-1, block)
    pieces = jnp.fft.irfft(jnp.fft.rfft(blocks, 2 * block) * jnp.fft.rfft(taps, 2 * block))
    joined = pieces[:, :block] + jnp.pad(pieces[:-1, block:], ((1, 0), (0, 0)))
    return trim(joined.ravel()[lead : lead + len(audio)], length)


def _ratio(above: Array, below: Array) -> Array:
    """Zero where there is nothing to divide by."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), 0)
