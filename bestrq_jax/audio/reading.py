"""Any audio file or array as the models take it: float32, mono, 16 kHz."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bestrq_jax.audio.decoders import BadAudio, Decoder, open_decoder, pcm_to_float
from bestrq_jax.audio.headers import Header, plain_header
from bestrq_jax.errors import UserError

__all__ = [
    "AUDIO_SUFFIXES",
    "SAMPLE_RATE",
    "BadAudio",
    "model_samples",
    "probe",
    "read_audio",
    "read_blocks",
    "to_model_audio",
]

SAMPLE_RATE = 16000
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".sph", ".nist", ".mp3", ".mp2", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".mp4", ".aac"),
    *(".webm", ".mka", ".mkv", ".mov", ".wma", ".amr", ".3gp", ".wv", ".ape"),
)
# A duration may be typed to a tenth of a second; the two ends of a segment, to a hundredth.
DURATION_SLACK = SAMPLE_RATE // 10
SEGMENT_SLACK = SAMPLE_RATE // 50
# Corpora hold positions in 32 bits, which is 74 hours.
MOST_SAMPLES = 2**32 - 1
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 32
_Count = TypeVar("_Count", int, np.ndarray)


def model_samples(frames: _Count, rate: _Count) -> _Count:
    """The length at 16 kHz of `frames` at `rate`."""
    return (2 * frames * SAMPLE_RATE + rate) // (2 * rate)


def probe(path: str | Path) -> Header:
    """A file's length, rate and channels, decoding no more than it takes to trust them."""
    header = _quick_header(path)
    if header is None:
        with open_decoder(Path(path)) as decoder:
            if decoder.is_float:
                frames = sum(map(len, _mono_blocks(Path(path), decoder, None, 0, None)))
            else:
                frames = decoder.count_frames()
            header = Header(frames, decoder.rate, decoder.channels)
    _check_rate(path, header.rate)
    samples = model_samples(header.frames, header.rate)
    if not 0 < samples <= MOST_SAMPLES:
        raise BadAudio(path, "is longer than 74 hours; split it" if samples else "holds no samples")
    return header


def read_audio(
    path: str | Path,
    *,
    channel: int | None = None,
    start: int = 0,
    samples: int | None = None,
    to_end: bool = False,
) -> np.ndarray:
    """The whole of `read_blocks`, which describes the arguments."""
    blocks = list(read_blocks(path, channel=channel, start=start, samples=samples, to_end=to_end))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def read_blocks(
    path: str | Path,
    *,
    channel: int | None = None,
    start: int = 0,
    samples: int | None = None,
    to_end: bool = False,
) -> Iterator[np.ndarray]:
    """A file's audio in blocks of bounded size, or `BadAudio`.

    Channels are averaged, unless `channel` (from 0) picks one; a mono file gives its only one.
    `start` and `samples` count at 16 kHz. With `samples`, exactly that many come back. `to_end`
    says that the file should end there too, so that a wrong duration never crops it.
    """
    path = path if isinstance(path, Path) else Path(path)
    with open_decoder(path) as decoder:
        _check_rate(path, decoder.rate)
        slack = DURATION_SLACK if to_end else SEGMENT_SLACK
        slack += model_samples(decoder.delay, decoder.rate)
        limit = None if samples is None else samples + (slack + 1 if to_end else 0)
        found = 0
        for block in _from_sample(path, decoder, channel, start, limit):
            kept = block if samples is None else block[: max(samples - found, 0)]
            found += len(block)
            if len(kept):
                yield kept
    if samples is None:
        if not found:
            raise BadAudio(path, f"holds no samples from {start / SAMPLE_RATE:.2f} s on")
        return
    listed = f"{(start + samples) / SAMPLE_RATE:.2f} s"
    if to_end and found > samples + slack:
        raise BadAudio(path, f"is longer than the {listed} that is listed for it")
    if found < samples - slack or not found:
        end = f"at {(start + found) / SAMPLE_RATE:.2f} s" if found else "earlier"
        what = "it is listed as lasting" if to_end else "a segment of it runs to"
        raise BadAudio(path, f"{what} {listed}, but it ends {end}")
    if found < samples:
        yield np.zeros(samples - found, np.float32)


def to_model_audio(array: ArrayLike, sample_rate: int, *, channel: int | None = None) -> np.ndarray:
    """A user's float or integer PCM, of shape (samples,) or with channels on either axis."""
    audio = np.asarray(array)
    if sample_rate not in _RATES:
        raise UserError(f"sample_rate is {sample_rate!r}. Give it in hertz, such as 16000.")
    if audio.dtype.kind != "f" and audio.dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise UserError(
            f"The scale of {audio.dtype} audio is unknown. Pass floats within ±1, or int16 PCM."
        )
    if audio.dtype.name == "int32" and 0 < np.abs(audio, dtype=np.int64).max(initial=0) <= 2**15:
        raise UserError(
            "This int32 audio may be 16-bit PCM or nearly silent. Pass floats within ±1, or int16."
        )
    audio = pcm_to_float(_channels_last(audio))
    if not np.isfinite(audio).all():
        raise UserError("The audio holds NaN or infinite samples.")
    if problem := channel_problem(audio.shape[1], channel):
        raise UserError(f"The audio {problem}.")
    return np.concatenate(list(_resample([_mono(audio, channel)], int(sample_rate))))


def to_mono(block: np.ndarray, channel: int | None, source: str) -> np.ndarray:
    """`block` is (samples, channels). An error speaks of `source`."""
    if problem := channel_problem(block.shape[1], channel):
        raise UserError(f"{source} {problem}.")
    return _mono(block, channel)


def _channels_last(audio: np.ndarray) -> np.ndarray:
    if audio.size == 0:
        raise UserError("The audio holds no samples.")
    if audio.ndim == 1:
        return audio[:, None]
    if audio.ndim == 2 and (
        1 in audio.shape or min(audio.shape) <= _MOST_CHANNELS < max(audio.shape)
    ):
        return audio if audio.shape[0] > audio.shape[1] else audio.T
    raise UserError(
        f"An array of shape {audio.shape} is not clearly one recording. Pass (samples,), or "
        f"(samples, channels) with at most {_MOST_CHANNELS} channels."
    )


def _quick_header(path: str | Path) -> Header | None:
    try:
        # Without O_NONBLOCK, a named pipe would hold the scan for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return plain_header(descriptor, os.lseek(descriptor, 0, os.SEEK_END))
        finally:
            os.close(descriptor)
    except OSError:
        return None  # The decoder will say why.


def _check_rate(path: str | Path, rate: int) -> None:
    if rate not in _RATES:
        raise BadAudio(path, f"has a sample rate of {rate} Hz")


def _from_sample(
    path: Path, decoder: Decoder, channel: int | None, start: int, limit: int | None
) -> Iterator[np.ndarray]:
    """At most `limit` samples from `start` on, equal to that part of the whole file's."""
    # The resampler needs a margin to settle, and must begin where both rates have a sample.
    margin = 0 if decoder.rate == SAMPLE_RATE else SAMPLE_RATE // 10
    stride = SAMPLE_RATE // math.gcd(SAMPLE_RATE, decoder.rate)
    position = max(start - margin, 0) // stride * stride
    first = position * decoder.rate // SAMPLE_RATE
    stop = None if limit is None else start + limit
    wanted = None if stop is None else (stop + margin) * decoder.rate // SAMPLE_RATE - first
    for block in _resample(_mono_blocks(path, decoder, channel, first, wanted), decoder.rate):
        yield block[max(start - position, 0) : None if stop is None else max(stop - position, 0)]
        position += len(block)


def _mono_blocks(
    path: Path, decoder: Decoder, channel: int | None, first: int, wanted: int | None
) -> Iterator[np.ndarray]:
    if problem := channel_problem(decoder.channels, channel):
        raise BadAudio(path, problem)
    for block in decoder.blocks(first, wanted):
        if decoder.is_float and not np.isfinite(block).all():
            raise BadAudio(path, "holds NaN or infinite samples")
        yield _mono(block, channel)


def channel_problem(channels: int, channel: int | None) -> str | None:
    if channel is None or 0 <= channel < channels or (channels == 1 and channel > 0):
        return None
    return f"has no channel {channel}; its {channels} are counted from 0"


def _mono(block: np.ndarray, channel: int | None) -> np.ndarray:
    channels = block.shape[1]
    if channels == 1 or channel is not None:
        return np.ascontiguousarray(block[:, min(channel or 0, channels - 1)])
    # Adding columns is many times faster than a mean over the short axis.
    return sum(block.T[1:], block[:, 0]) / np.float32(channels)


def _resample(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return

    import soxr

    stream = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for block in blocks:
        yield stream.resample_chunk(block)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
