"""A file's samples at its own rate, from libsndfile or FFmpeg."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import soundfile

from bestrq_jax.audio.headers import TRUNCATED, length_problem
from bestrq_jax.errors import UserError

_BLOCK_FRAMES = 2**19
_UNKNOWN_LENGTH = 2**63 - 1
# Tags in the middle of an MP3 stream, as in joined podcasts, look like a damaged frame each.
_DAMAGED_MP3_FRAMES = 10
_LONGEST_HOLE_SECONDS = 600


class BadAudio(UserError):
    """A file that cannot give the audio that was asked of it."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = Path(path)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Decoder(Protocol):
    rate: int
    channels: int
    # Frames by which programs disagree about the length of such a file.
    delay: int
    # Whether it is floating-point PCM, which can hold NaN.
    is_float: bool

    def count_frames(self) -> int:
        """The length, having checked that the end can be read."""

    def blocks(self, first: int, wanted: int | None) -> Iterator[np.ndarray]:
        """Float32 (frames, channels) from frame `first` on, perhaps beyond `wanted` frames."""


@contextmanager
def open_decoder(path: Path) -> Iterator[Decoder]:
    """libsndfile reads a file if it knows its length and it is not MP3; FFmpeg reads the rest.

    libsndfile seeks inexactly in MP3, and stops half-way through one that has no length tag.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadAudio(path, "is not a regular file")
        if status.st_size == 0:
            raise BadAudio(path, "is empty")
        with path.open("rb") as file:
            if problem := length_problem(file.fileno(), status.st_size):
                raise BadAudio(path, problem)
            with _open_libsndfile(path) or _open_ffmpeg(path, file) as decoder:
                yield decoder
    except FileNotFoundError:
        raise BadAudio(path, "does not exist") from None
    except OSError as error:
        raise BadAudio(path, f"cannot be read: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise BadAudio(path, f"is truncated or damaged ({error.error_string})") from None


def pcm_to_float(samples: np.ndarray) -> np.ndarray:
    """Scales integer PCM to [-1, 1). Unsigned PCM has its silence in the middle of its range."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32) / np.float32(2 ** (8 * samples.itemsize - 1))
    return scaled - 1 if samples.dtype.kind == "u" else scaled


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Else soundfile seeks after each read to where it already is, which in FLAC is a search.
        return False


class _Libsndfile:
    delay = 0

    def __init__(self, sound: _SoundFile) -> None:
        self._sound = sound
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels
        self.is_float = sound.subtype in ("FLOAT", "DOUBLE")

    def __enter__(self) -> "_Libsndfile":
        return self

    def __exit__(self, *_: object) -> None:
        self._sound.close()

    def count_frames(self) -> int:
        if self._sound.format == "FLAC":
            list(self.blocks(self._sound.frames - 1, 1))
        return self._sound.frames

    def blocks(self, first: int, wanted: int | None) -> Iterator[np.ndarray]:
        left = self._sound.frames - first
        left = left if wanted is None else min(left, wanted)
        if first and left > 0:
            self._sound.seek(first)
        while left > 0:
            block = self._sound.read(min(left, _BLOCK_FRAMES), "float32", always_2d=True)
            if not len(block):
                raise BadAudio(os.fsdecode(self._sound.name), TRUNCATED)
            left -= len(block)
            yield block


def _open_libsndfile(path: Path) -> _Libsndfile | None:
    # Its MP3 parser prints to standard error, and soundfile asks for the layout of ".raw" files.
    if path.suffix.lower() in (".mp3", ".raw"):
        return None
    try:
        sound = _SoundFile(os.fsencode(path.absolute()))
    except soundfile.LibsndfileError:
        return None
    knows_length = 0 < sound.frames < _UNKNOWN_LENGTH and soundfile.SoundFile.seekable(sound)
    if knows_length and "MPEG" not in sound.subtype:
        return _Libsndfile(sound)
    sound.close()
    return None


class _FFmpeg:
    delay = 2304

    def __init__(self, path: Path, container: Any) -> None:
        self._path = path
        self._container = container
        self._stream = container.streams.audio[0]
        self._is_mp3 = container.format.name == "mp3"
        self._frames = self._decode()
        # The first frame knows the rate better than the container does, as in HE-AAC.
        self._first: Any = next(self._frames, None)
        if self._first is None:
            raise BadAudio(path, "holds no samples")
        self.rate: int = self._first.sample_rate
        self.channels: int = self._first.layout.nb_channels
        self.is_float = self._stream.codec_context.name.startswith("pcm_f")
        self._frames_a_tick = float(self._stream.time_base * self.rate)

    def count_frames(self) -> int:
        # MP3 timestamps are counted frames, so the last second is enough to decode.
        seconds = (self._stream.duration or 0) * self._stream.time_base if self._is_mp3 else 0
        tail = self._from(int((seconds - 1) * self.rate))
        return max(at + frame.samples for at, frame in tail)

    def blocks(self, first: int, wanted: int | None) -> Iterator[np.ndarray]:
        held: list[np.ndarray] = []
        reached = first
        for at, frame in self._from(first):
            if at > reached:
                held.append(np.zeros((at - reached, self.channels), np.float32))
            if at + frame.samples > reached:
                held.append(self._samples(frame)[max(reached - at, 0) :])
                reached = at + frame.samples
            if len(held) >= 64:
                yield np.concatenate(held)
                held = []
            if wanted is not None and reached >= first + wanted:
                break
        if held:
            yield np.concatenate(held)

    def _from(self, first: int) -> Iterator[tuple[int, Any]]:
        """Decoded frames and their positions, from somewhere at or before `first`."""
        position, frames = self._seek(first)
        # A hole in the timestamps stays a silence, so that reading on and seeking agree. A small
        # one, outside MP3, is only the jitter of a live recording.
        jitter = 0 if self._is_mp3 else self.rate // 10
        for frame in frames:
            hole = (self._stamped(frame) or 0) - position
            if hole > _LONGEST_HOLE_SECONDS * self.rate:
                raise BadAudio(self._path, "has a long hole in its timestamps; convert it to FLAC")
            position += hole if hole > jitter else 0
            yield position, frame
            position += frame.samples

    def _seek(self, first: int) -> tuple[int, Iterator[Any]]:
        origin, tick = self._first.pts, self._stream.time_base
        # Lossy codecs need what came before to settle.
        seconds = first // self.rate - 1
        if seconds < 2 or origin is None:
            return 0, chain([self._first], self._frames)
        self._container.seek(origin + int(seconds / tick), stream=self._stream)
        frames = self._decode()
        frame = next(frames, None)
        position = None if frame is None else self._stamped(frame)
        if frame is None or position is None or position > first:
            raise BadAudio(self._path, "does not allow seeking; convert it to FLAC")
        # WebM rounds its timestamps to milliseconds, but frames of one size lie on a grid.
        error = math.remainder(position - self._first.samples, frame.samples)
        return position - int(error) * (abs(error) <= tick * self.rate), chain([frame], frames)

    def _stamped(self, frame: Any) -> int | None:
        if frame.pts is None or self._first.pts is None:
            return None
        return round((frame.pts - self._first.pts) * self._frames_a_tick)

    def _decode(self) -> Iterator[Any]:
        import av

        damaged, end = 0, None
        for packet in self._container.demux(self._stream):
            if packet.pts is not None:
                end = packet.pts + (packet.duration or 0)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                damaged += 1
                if not self._is_mp3 or damaged > _DAMAGED_MP3_FRAMES:
                    raise
        if end is not None and end * self._stream.time_base < self._declared_seconds() - 0.25:
            raise BadAudio(self._path, TRUNCATED)

    def _declared_seconds(self) -> float:
        """The length in the header, for containers in which it is no estimate."""
        kind = self._container.format.name.split(",")[0]
        if kind in ("mov", "flac"):
            return float((self._stream.duration or 0) * self._stream.time_base)
        if kind == "matroska" and len(self._container.streams) == 1:
            return (self._container.duration or 0) / 1e6
        return 0

    def _samples(self, frame: Any) -> np.ndarray:
        if frame.sample_rate != self.rate:
            raise BadAudio(self._path, "changes its sample rate part-way; convert it to FLAC")
        array = frame_samples(frame)
        if array.shape[1] != self.channels:
            return array.mean(axis=1, keepdims=True).repeat(self.channels, axis=1)
        return array


def frame_samples(frame: Any) -> np.ndarray:
    """One of FFmpeg's frames, as floats of (samples, channels)."""
    array = frame.to_ndarray()
    return pcm_to_float(array.T if frame.format.is_planar else array.reshape(frame.samples, -1))


def open_container(file: Any, **options: str) -> Any:
    """FFmpeg takes a name for a URL, and follows the URLs in a playlist whatever it is called.

    So it gets an open file, and no protocol with which to open another.
    """
    import av

    # Before 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
    older: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(file, "r", container_options=options | {"protocol_whitelist": "none"}, **older)


@contextmanager
def _open_ffmpeg(path: Path, file: BinaryIO) -> Iterator[_FFmpeg]:
    import av

    try:
        container = open_container(file)
    except (av.FFmpegError, OSError):
        raise BadAudio(path, "is not audio, or its header is damaged") from None
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadAudio(path, "holds no audio in a known encoding")
        try:
            yield _FFmpeg(path, container)
        except av.FFmpegError as error:
            raise BadAudio(path, f"is truncated or damaged ({error.strerror})") from None
