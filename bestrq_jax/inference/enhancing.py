"""Enhancing recordings of any length, rate and channels with a model of mono audio at 16 kHz."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import soxr

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress
from bestrq_jax.inference.batching import Compute, run_batches
from bestrq_jax.inference.recordings import Frames, Recording
from bestrq_jax.inference.windows import WINDOW_SECONDS, split_windows

Blocks = Iterator[Frames]
"""A recording's result, in order. Iterating may raise `BadAudio`."""

_FADE_SECONDS = 0.25


class _Piece:
    """A stretch of a recording, read once for all its channels."""

    def __init__(self, recording: Recording, start: int, stop: int) -> None:
        self._recording, self._span = recording, (start, stop)
        _, self.rate, self.channels = recording.header
        self.samples = -(-(stop - start) * SAMPLE_RATE // self.rate)
        self._lock = threading.Lock()
        self._held: tuple[Frames, Frames] | None = None

    def audio(self) -> tuple[Frames, Frames]:
        """As it is, and at 16 kHz."""
        with self._lock:
            if self._held is None:
                own = self._recording.read(*self._span)
                self._held = own, _resample(own, self.rate, SAMPLE_RATE, self.samples)
            return self._held

    def finish(self, results: Sequence[Any], hop: int) -> Frames | BadAudio:
        """From each channel's enhanced audio and top gains, to the result at the piece's rate."""
        if error := next((result for result in results if isinstance(result, BadAudio)), None):
            return error
        (own, heard), self._held = self.audio(), None
        enhanced = np.stack([audio[: self.samples] for audio, _ in results], axis=1)
        if self.rate == SAMPLE_RATE:
            return enhanced
        enhanced, heard = (
            _resample(x, SAMPLE_RATE, self.rate, len(own)) for x in (enhanced, heard)
        )
        # What the model cannot hear is turned down with the top octave of what it can.
        centres = np.arange(self.samples // hop + 1) * (hop * self.rate / SAMPLE_RATE)
        for channel, (_, gains) in enumerate(results):
            gain = np.interp(np.arange(len(own)), centres, gains[: len(centres)])
            enhanced[:, channel] += gain * (own[:, channel] - heard[:, channel])
        return enhanced


@dataclass(frozen=True)
class _Channel:
    """What `run_batches` needs of a clip."""

    piece: _Piece
    number: int

    @property
    def samples(self) -> int:
        return self.piece.samples

    def blocks(self) -> Iterator[np.ndarray]:
        yield self.piece.audio()[1][:, self.number]


@dataclass(frozen=True)
class Enhancing:
    compute: Compute
    """Gives each row's audio and `top_gain`."""
    hop: int
    batch_seconds: float

    def __call__(self, recordings: Mapping[int, Recording]) -> Iterator[tuple[int, Blocks]]:
        """Each one's key and result, in no set order. Use up one's blocks before the next's."""
        seconds = {key: each.header.frames / each.header.rate for key, each in recordings.items()}
        short = [key for key in recordings if seconds[key] <= WINDOW_SECONDS]
        with progress("enhancing (seconds of audio)", np.ceil(sum(seconds.values()))) as advance:

            def counted(key: int, results: Iterator[Frames | BadAudio]) -> Blocks:
                for result in results:
                    if isinstance(result, BadAudio):
                        raise result
                    advance(len(result) / recordings[key].header.rate)
                    yield result

            for key, recording in recordings.items():
                if seconds[key] > WINDOW_SECONDS:
                    yield key, counted(key, self._windowed(recording))
            pieces = [_Piece(recordings[key], 0, recordings[key].header.frames) for key in short]
            for place, result in self._run(pieces):
                yield short[place], counted(short[place], iter([result]))

    def _windowed(self, recording: Recording) -> Blocks:
        frames, rate, channels = recording.header
        stride = max(1, round(self.hop * rate / SAMPLE_RATE))
        windows = split_windows(frames, stride=stride, frames=int(WINDOW_SECONDS * rate) // stride)
        pieces = [_Piece(recording, start, stop) for start, stop, _ in windows]
        tail = np.zeros((0, channels), np.float32)
        # They come back in order, as only the last can be shorter than the others.
        for place, result in self._run(pieces):
            if isinstance(result, BadAudio):
                raise result
            kept = windows[place].kept
            block, after = np.split(
                result[kept.start * stride :], [(kept.stop - kept.start) * stride]
            )
            # Two windows need not agree where they meet, and a step there would click.
            fading = min(len(tail), len(block))
            share = np.linspace(1, 0, fading, dtype=np.float32)[:, None]
            block[:fading] += share * (tail[:fading] - block[:fading])
            tail = after[: round(_FADE_SECONDS * rate)]
            yield block

    def _run(self, pieces: Sequence[_Piece]) -> Iterator[tuple[int, Frames | BadAudio]]:
        places = [place for place, piece in enumerate(pieces) for _ in range(piece.channels)]
        clips: list[Any] = [_Channel(piece, n) for piece in pieces for n in range(piece.channels)]
        rows = run_batches(self.compute, clips, stride=self.hop, batch_seconds=self.batch_seconds)
        # A piece's channels are equally long, so they come back together.
        for place, group in groupby(rows, lambda row: places[row[0]]):
            yield place, pieces[place].finish([result for _, result in group], self.hop)


def _resample(audio: Frames, rate: int, wanted_rate: int, frames: int) -> Frames:
    if rate == wanted_rate:
        return audio
    # The silence after it makes up for any rounding of the length.
    padded = np.pad(audio, ((0, 2 * -(-rate // wanted_rate)), (0, 0)))
    return soxr.resample(padded, rate, wanted_rate)[:frames]
