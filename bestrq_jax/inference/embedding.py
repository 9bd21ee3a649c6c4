"""Encoder frames for clips of any length, a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress
from bestrq_jax.inference.batching import batch_size, run_batches
from bestrq_jax.inference.clips import Clip, Inputs
from bestrq_jax.inference.encoder import CompiledEncoder
from bestrq_jax.inference.streaming import Stream, fits_a_stream
from bestrq_jax.inference.view import Chunking, Layers
from bestrq_jax.inference.windows import Window, check_window, split_windows

Blocks = Iterator[np.ndarray]
"""A clip's frames, in order along the last axis but one. Iterating may raise `BadAudio`."""


@dataclass(frozen=True)
class Embedder:
    encoder: CompiledEncoder
    layers: Layers
    chunking: Chunking | None
    window_seconds: float
    batch_seconds: float | None
    doing: str = "embedding"

    def __post_init__(self) -> None:
        check_window(self.window_seconds)
        batch_size(self.batch_seconds)

    def shape(self, clip: Clip) -> tuple[int, ...]:
        return self.layers.shape(self.encoder.frames(clip.samples), self.encoder.width)

    def __call__(self, clips: Sequence[Clip]) -> Iterator[tuple[int, Blocks]]:
        """Each clip's index and frames, in no set order. Use up one's blocks before the next's."""
        seconds = sum(clip.samples for clip in clips) / SAMPLE_RATE
        with progress(f"{self.doing} (seconds of audio)", np.ceil(seconds)) as advance:

            def counted(blocks: Blocks) -> Blocks:
                for block in blocks:
                    advance(block.shape[-2] * self.encoder.stride / SAMPLE_RATE)
                    yield block

            for index, blocks in self._each(clips):
                yield index, counted(blocks)

    def collect(self, inputs: Inputs) -> Any:
        """Each clip's frames as one array, in the form of the input."""
        results = {}
        for index, blocks in self(inputs.clips):
            try:
                results[index] = np.concatenate(list(blocks), axis=-2)
            except BadAudio as error:
                inputs.leave_out(error)
        return inputs.arrange(results)

    @property
    def _window_frames(self) -> int:
        return int(np.ceil(self.window_seconds * SAMPLE_RATE / self.encoder.stride))

    def _each(self, clips: Sequence[Clip]) -> Iterator[tuple[int, Blocks]]:
        short = []
        for index, clip in enumerate(clips):
            if clip.samples <= self._window_frames * self.encoder.stride:
                short.append(index)
            elif self.chunking and fits_a_stream(self.chunking) and self.encoder.module.causal:
                yield index, self._streamed(clip, self.chunking)
            else:
                yield index, self._windowed(clip)
        for row, result in self._run([clips[index] for index in short]):
            frames = self.encoder.frames(clips[short[row]].samples)
            yield short[row], _part(result, slice(frames))

    def _streamed(self, clip: Clip, chunking: Chunking) -> Blocks:
        """Unlike windows, this is exact at any length."""
        stream = Stream(self.encoder, chunking, self.layers, SAMPLE_RATE)
        yield from map(stream.push, clip.blocks())
        yield stream.finish()

    def _windowed(self, clip: Clip) -> Blocks:
        windows: list[Window] = split_windows(
            clip.samples,
            stride=self.encoder.stride,
            frames=self._window_frames,
            unit=self.chunking.size if self.chunking else 1,
        )
        # They come back in order, as only the last can be shorter than the others.
        for row, result in self._run([clip.part(start, stop) for start, stop, _ in windows]):
            yield from _part(result, windows[row].kept)

    def _run(self, clips: Sequence[Clip]) -> Iterator[tuple[int, Any]]:
        encode = partial(self.encoder.encode, chunking=self.chunking, layers=self.layers)
        stride = self.encoder.stride
        return run_batches(encode, clips, stride=stride, batch_seconds=self.batch_seconds)


def _part(result: np.ndarray | BadAudio, frames: slice) -> Blocks:
    if isinstance(result, BadAudio):
        raise result
    yield result[..., frames, :]
