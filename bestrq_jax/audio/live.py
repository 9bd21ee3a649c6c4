"""Audio from a pipe, a piece at a time as it arrives."""

from collections.abc import Iterator
from io import BufferedReader
from itertools import chain
from typing import NamedTuple

import numpy as np

from bestrq_jax.audio.decoders import frame_samples, open_container
from bestrq_jax.audio.reading import to_mono
from bestrq_jax.errors import UserError

_READ_BYTES = 4096
# FFmpeg would otherwise listen for seconds before its first frame.
_OPTIONS = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}


class Live(NamedTuple):
    rate: int
    pieces: Iterator[np.ndarray]
    """Mono, at `rate`."""


class _Arrivals:
    """A file whose `read` returns what has come, without waiting to fill its size."""

    def __init__(self, pipe: BufferedReader) -> None:
        self.read = pipe.read1


def read_raw(pipe: BufferedReader, rate: int) -> Live:
    """16-bit little-endian mono samples, with no header."""

    def pieces() -> Iterator[np.ndarray]:
        while data := pipe.read1(_READ_BYTES):
            data += pipe.read(len(data) % 2)
            yield np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / 2**15

    return Live(rate, pieces())


def read_encoded(pipe: BufferedReader, channel: int | None) -> Live:
    """Any format that needs no seeking, as WAV, FLAC, Ogg and MP3."""
    frames = _frames(pipe)
    if (first := next(frames, None)) is None:
        raise UserError("standard input holds no audio.")

    def pieces() -> Iterator[np.ndarray]:
        for samples, rate in chain([first], frames):
            if rate != first[1]:
                raise UserError("the audio on standard input changes its sample rate part-way.")
            yield to_mono(samples, channel, "standard input")

    return Live(first[1], pieces())


def _frames(pipe: BufferedReader) -> Iterator[tuple[np.ndarray, int]]:
    import av

    try:
        with open_container(_Arrivals(pipe), **_OPTIONS) as container:
            for stream in container.streams.audio[:1]:
                yield from ((frame_samples(f), f.sample_rate) for f in container.decode(stream))
    except av.FFmpegError as error:
        raise UserError(
            f"cannot read standard input ({error.strerror}). Pipe WAV, FLAC, Ogg or MP3, or give"
            " --raw RATE for 16-bit mono samples without a header."
        ) from None
