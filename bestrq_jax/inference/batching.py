"""Running a compiled function over clips of any lengths, in few shapes and with little padding."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.data.parallel import map_in_order, usable_cores
from bestrq_jax.errors import UserError
from bestrq_jax.inference.clips import Clip

# A CPU needs enough frames to repay reading the weights, and few enough to stay in its caches.
_CPU_BATCH_SECONDS, _ACCELERATOR_BATCH_SECONDS = 41.0, 656.0
_SHORTEST_RUNG = 32
_RUNGS_AN_OCTAVE = 4
_MOST_WORKERS = 4

Compute = Callable[[Float[np.ndarray, "rows samples"], Int[np.ndarray, " rows"]], Any]
"""From zero-padded audio and each row's length, to a tree of arrays with rows first."""


class Batch(NamedTuple):
    members: list[int]
    rows: int
    frames: int


def rung(frames: int) -> int:
    """The ladder's first length that holds `frames`: 32, 40, 48, 56, 64, 80, 96 and so on."""
    frames = max(frames, _SHORTEST_RUNG)
    spacing = 2 ** (frames.bit_length() - 1) // _RUNGS_AN_OCTAVE
    return math.ceil(frames / spacing) * spacing


def choose_rungs(lengths: Sequence[int], shape_cost: int) -> list[int]:
    """The rungs that each spare more than `shape_cost` frames of padding, in rising order."""
    counts = Counter(map(rung, lengths))
    while len(counts) > 1:
        padding, low, high = min(
            (counts[low] * (high - low), low, high) for low, high in pairwise(sorted(counts))
        )
        if padding > shape_cost:
            break
        counts[high] += counts.pop(low)
    return sorted(counts)


def plan_batches(lengths: Sequence[int], budget: int) -> list[Batch]:
    """Batches of about `budget` frames. The longest come first, so that memory fails at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    # Compiling a shape takes at least as long as computing a batch.
    rungs = choose_rungs(lengths, shape_cost=budget)
    batches: list[Batch] = []
    done = 0
    while done < len(order):
        frames = rungs[bisect_left(rungs, lengths[order[done]])]
        rows = max(1, budget // frames)
        members = order[done : done + rows]
        if not batches or batches[-1].frames != frames:
            rows = min(rows, 1 << (len(members) - 1).bit_length())
        batches.append(Batch(members, rows, frames))
        done += len(members)
    return batches


def batch_size(asked: float | None, on_cpu: float = _CPU_BATCH_SECONDS) -> float:
    """The padded seconds of one call."""
    if asked is None:
        return on_cpu if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SECONDS
    if not 0 < asked < math.inf:
        raise UserError(f"batch_seconds is {asked}. Give a number above 0.")
    return asked


def run_batches(
    compute: Compute, clips: Sequence[Clip], *, stride: int, batch_seconds: float | None = None
) -> Iterator[tuple[int, Any | BadAudio]]:
    """Each clip's index with its row of the result, still padded, or with why it has none.

    A frame is `stride` samples. Longer clips come first, and equal ones in their order.
    """
    lengths = [clip.samples // stride + 1 for clip in clips]
    batches = plan_batches(lengths, int(batch_size(batch_seconds) * SAMPLE_RATE / stride))

    def run(batch: Batch) -> list[tuple[int, Any]]:
        members = [clips[index] for index in batch.members]
        audio, samples, errors = _read(members, batch.rows, batch.frames * stride - 1)
        result = jax.device_get(compute(audio, samples))
        return [
            (index, errors.get(row) or _row(result, row)) for row, index in enumerate(batch.members)
        ]

    # While one thread decodes or compiles, another computes.
    for results in map_in_order(run, batches, min(max(usable_cores(), 2), _MOST_WORKERS)):
        yield from results


def _read(
    clips: Sequence[Clip], rows: int, room: int
) -> tuple[np.ndarray, np.ndarray, dict[int, BadAudio]]:
    audio, samples, errors = np.zeros((rows, room), np.float32), np.zeros(rows, np.int32), {}
    for row, clip in enumerate(clips):
        try:
            np.concatenate(list(clip.blocks()), out=audio[row, : clip.samples])
            samples[row] = clip.samples
        except BadAudio as error:
            errors[row] = error
    return audio, samples, errors


def _row(result: Any, row: int) -> Any:
    return jax.tree.map(lambda array: array[row], result)
