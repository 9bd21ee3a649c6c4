"""From a plan to arrays: cuts updates into calls, and decodes this process's rows ahead of use."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Protocol

import grain
import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.parallel import usable_cores
from bestrq_jax.data.plan import Bucket, Group, Plan

Arrays = dict[str, np.ndarray]

TALLY = "tally"
"""The batch entry that holds, for each row, the numbers named in `TALLIED`."""
TALLIED = ("seconds", "rows", "utterances", "bad")

CALLS_AHEAD = 4
_MAX_THREADS = 16
# What a call costs besides its rows, as a share of a full one. It weighs calls against filler.
_CALL_OVERHEAD = 0.1


class RowMaker(Protocol):
    def blank(self, samples: int) -> Arrays: ...

    def load(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> Arrays: ...


class Layout(NamedTuple):
    """How calls are shaped: the rows on one device for each bucket, and who holds the devices."""

    rows: Sequence[int]
    devices: int
    local: Sequence[int]
    """The indices of this process's devices."""


class Call(NamedTuple):
    """One pass through the model, on all devices."""

    number: int
    """Its place within its update."""
    last: bool
    """Whether it completes its update."""
    batch: Any
    rows: Sequence[int] = ()
    """Where this process's rows are in the corpus. Filler follows them."""


def rows_per_device(bucket: Bucket, seconds_per_device: float, devices: int) -> int:
    """The count within `seconds_per_device` at which a full group costs least."""
    most = max(1, round(seconds_per_device * SAMPLE_RATE) // bucket.longest)

    def cost(rows: int) -> float:
        calls = -(-bucket.rows // (rows * devices))
        return calls * (rows + _CALL_OVERHEAD * most)

    return min(range(1, most + 1), key=cost)


def cut_into_calls(groups: list[Group], layout: Layout) -> list[Group]:
    pieces = []
    for bucket, rows, visits in groups:
        size = layout.rows[bucket] * layout.devices
        spans = (slice(start, start + size) for start in range(0, len(rows), size))
        pieces += [Group(bucket, rows[span], visits[span]) for span in spans]
    return pieces


def blank_batch(task: RowMaker, samples: int, rows: int) -> Arrays:
    blank = task.blank(samples) | {TALLY: np.zeros(len(TALLIED), np.float32)}
    return {
        name: np.broadcast_to(value, (rows, *value.shape)).copy() for name, value in blank.items()
    }


def stack_rows(
    task: RowMaker, rows: Iterable[Mapping[str, Any]], samples: int, count: int
) -> Arrays:
    """A batch of `count` rows: the loaded ones, and then filler."""
    batch = blank_batch(task, samples, count)
    for slot, row in enumerate(rows):
        for name, value in row.items():
            batch[name][slot, ...][tuple(map(slice, value.shape))] = value
    return batch


class Loader:
    def __init__(
        self,
        corpus: Corpus,
        plan: Plan,
        task: RowMaker,
        layout: Layout,
        place: Callable[[Arrays], Any] = dict,
    ) -> None:
        """`place` moves this process's part of a batch to its devices."""
        self._corpus, self._plan, self._task = corpus, plan, task
        self._layout, self._place = layout, place
        self._named: set[str] = set()

    @contextmanager
    def calls(self, position: int = 0) -> Iterator[Iterator[Call]]:
        """The calls of the plan's updates from `position` on. Earlier audio is never read."""
        updates = grain.MapDataset.source(self._plan)[position:].to_iter_dataset(
            grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        )
        # The decoders release the interpreter, so threads are enough.
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as threads:
            calls = grain.experimental.FlatMapIterDataset(updates, _Cut(self._layout)).map(
                lambda call: self._read(call, threads)
            )
            ahead = grain.experimental.ThreadPrefetchIterDataset(
                calls, prefetch_buffer_size=CALLS_AHEAD
            )
            with closing(iter(ahead)) as iterator:
                yield iterator

    def _read(self, call: Call, threads: ThreadPoolExecutor) -> Call:
        group: Group = call.batch
        each = self._layout.rows[group.bucket]
        own = [device * each + row for device in self._layout.local for row in range(each)]
        places = [place for place in own if place < len(group.rows)]
        rows, visits = (each[places].tolist() for each in (group.rows, group.visits))
        longest = self._plan.buckets[group.bucket].longest
        batch = stack_rows(self._task, threads.map(self._row, rows, visits), longest, len(own))
        return call._replace(batch=self._place(batch), rows=rows)

    def _row(self, index: int, visit: int) -> Arrays:
        utterance, seed = self._corpus[index], self._plan.seed
        entropy = [zlib.crc32(utterance.id.encode())] if seed is None else [seed, visit, index]
        try:
            row = self._task.load(utterance, np.random.default_rng(entropy), seed is not None)
        except BadAudio as error:
            # It becomes a filler row: dropping it would put the processes out of step.
            if str(error) not in self._named:
                self._named.add(str(error))
                warn(f"left out {error}")
            return {TALLY: np.array([0, 1, 0, 1])}
        tally = [utterance.samples / SAMPLE_RATE, 1, utterance.window == 0, 0]
        return row | {TALLY: np.array(tally)}


class _Cut(grain.experimental.FlatMapTransform):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def flat_map(self, element: list[Group]) -> list[Call]:
        pieces = cut_into_calls(element, self._layout)
        return [Call(index, index == len(pieces) - 1, piece) for index, piece in enumerate(pieces)]
