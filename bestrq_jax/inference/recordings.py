"""Inputs at their own rate and with their own channels, for results that keep both."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bestrq_jax.audio.decoders import open_decoder, pcm_to_float
from bestrq_jax.audio.headers import TRUNCATED, Header
from bestrq_jax.audio.reading import (
    SAMPLE_RATE,
    SEGMENT_SLACK,
    BadAudio,
    channel_problem,
    model_samples,
    probe,
)
from bestrq_jax.data.corpus import Utterance

Frames = Float[np.ndarray, "frames channels"]


class Recording(NamedTuple):
    header: Header
    read: Callable[[int, int], Frames]
    """From one frame to another. It may raise `BadAudio`."""
    source: str | Path

    def only(self, channel: int | None) -> "Recording":
        """One channel of it, or with None all. A mono recording gives its only one."""
        if problem := channel_problem(self.header.channels, channel):
            raise BadAudio(self.source, problem)
        if channel is None or self.header.channels == 1:
            return self
        return self._replace(
            header=self.header._replace(channels=1),
            read=lambda start, stop: self.read(start, stop)[:, [channel]],
        )


def has_channels_first(array: ArrayLike) -> bool:
    shape = np.shape(array)
    return len(shape) == 2 and shape[0] <= shape[1]


def of_array(array: ArrayLike, rate: int) -> Recording:
    """Of an array that `to_model_audio` accepts."""
    audio = pcm_to_float(np.asarray(array))
    audio = audio.T if has_channels_first(audio) else audio.reshape(len(audio), -1)
    header = Header(len(audio), int(rate), audio.shape[1])
    return Recording(header, lambda start, stop: audio[start:stop], "The audio")


def of_file(utterance: Utterance) -> Recording:
    """Of a file, or of the segment that a manifest names."""
    path, whole = utterance.path, probe(utterance.path)
    ends = utterance.start, utterance.start + utterance.samples
    first, last = (round(end * whole.rate / SAMPLE_RATE) for end in ends)
    length = model_samples(whole.frames, whole.rate)
    if first >= whole.frames or (not utterance.to_end and ends[1] > length + SEGMENT_SLACK):
        listed, found = (f"{samples / SAMPLE_RATE:.2f} s" for samples in (ends[1], length))
        raise BadAudio(path, f"a segment of it runs to {listed}, but it ends at {found}")
    last = whole.frames if utterance.to_end else min(max(last, first + 1), whole.frames)

    def read(start: int, stop: int) -> Frames:
        with open_decoder(path) as decoder:
            blocks = list(decoder.blocks(first + start, stop - start))
        if sum(map(len, blocks)) < stop - start:
            raise BadAudio(path, TRUNCATED)
        return np.concatenate(blocks)[: stop - start]

    return Recording(whole._replace(frames=last - first), read, path)
