"""Where a recording is not silent, judged by its energy alone."""

from collections.abc import Iterable, Iterator

import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE

Span = tuple[int, int]

_HOP = SAMPLE_RATE // 50
# In hops: the shortest pause that is removed, and what is kept of it on either side.
_PAUSE, _MARGIN = 25, 8
_DIGITAL_SILENCE_DB = -100


def voiced_spans(blocks: Iterable[np.ndarray], longest: int) -> list[Span]:
    """(start, stop) in samples. A span over `longest` is divided where it is quietest."""
    levels, samples = _levels(blocks)
    sounding = levels[levels > _DIGITAL_SILENCE_DB]
    if not len(sounding):
        return []
    loud, floor = np.percentile(sounding, 99), np.percentile(levels, 5)
    # Just above the background, so that a distant speaker is kept; but where the background is
    # loud or absent, the speech sets the threshold.
    voiced = np.flatnonzero(levels > np.clip(floor + 10, loud - 55, loud - 25))
    breaks = np.flatnonzero(np.diff(voiced) > _PAUSE)
    starts = np.maximum(voiced[np.r_[0, breaks + 1]] - _MARGIN, 0)
    stops = np.minimum(voiced[np.r_[breaks, -1]] + 1 + _MARGIN, len(levels))
    return [
        (first * _HOP, min(last * _HOP, samples))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        for first, last in _divide(levels, start, stop, max(longest // _HOP, 2))
    ]


def _levels(blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, int]:
    """Decibels of each 20 ms, and the number of samples."""
    parts, rest, samples = [], np.zeros(0, np.float32), 0
    for block in blocks:
        samples += len(block)
        whole, rest = np.split(np.r_[rest, block], [(len(rest) + len(block)) // _HOP * _HOP])
        parts.append(np.square(whole.reshape(-1, _HOP)).mean(1))
    if len(rest):
        parts.append(np.square(rest).mean(keepdims=True))
    return 10 * np.log10(np.maximum(np.concatenate(parts), 1e-12)), samples


def _divide(levels: np.ndarray, start: int, stop: int, longest: int) -> Iterator[Span]:
    while stop - start > longest:
        # Neither side is left with less than a quarter of the limit.
        first = start + longest // 2
        last = min(start + longest, stop - longest // 4)
        # Over 100 ms, so that a gap between words wins over the closure of a stop consonant.
        around = np.pad(levels[first : last + 1], 2, mode="edge")
        cut = first + int(np.convolve(around, np.ones(5), "valid").argmin())
        yield start, cut
        start = cut
    yield start, stop
