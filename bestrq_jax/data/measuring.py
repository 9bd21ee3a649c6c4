"""The lengths of many files: measured in parallel, and remembered from one scan to the next."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bestrq_jax.audio.reading import BadAudio, model_samples, probe
from bestrq_jax.console import progress
from bestrq_jax.data.corpus import MOST_SAMPLES
from bestrq_jax.data.files import atomic, map_in_threads, usable_cores

_FIELDS = ("size", "modified", "changed", "frames", "rate", "channels")
_SAVE_SECONDS = 10
_MOST_FILES_A_TASK = 256
_MOST_THREADS = 16


@dataclass(frozen=True)
class Measurements:
    """One row for each file. A bad file has no frames, and a reason."""

    frames: np.ndarray
    rate: np.ndarray
    channels: np.ndarray
    reasons: dict[int, str]

    @property
    def samples(self) -> np.ndarray:
        return model_samples(self.frames, np.maximum(self.rate, 1))

    def formats(self) -> dict[tuple[int, int], int]:
        """The number of good files at each (rate, channels)."""
        good = self.frames > 0
        keys, counts = np.unique(self.rate[good] << 16 | self.channels[good], return_counts=True)
        return {divmod(int(key), 2**16): int(n) for key, n in zip(keys, counts, strict=True)}


def measure(
    names: pa.Array, resolve: Callable[[str], str | Path], cache: Path | None, key: str
) -> Measurements:
    """Probes each file, unless `cache` has it under `key` with the same size and times."""
    store = cache and _Store(cache / hashlib.sha256(os.fsencode(key)).hexdigest()[:16])
    facts = store.recall(names) if store else np.zeros((len(names), len(_FIELDS)), np.int64)
    reasons: dict[int, str] = {}

    def work(rows: slice) -> tuple[slice, bool]:
        known = facts[rows].tolist()
        found = []
        for row, name in enumerate(names[rows].to_pylist()):
            try:
                found.append(_facts(resolve(name), known[row] if store else None))
            except BadAudio as error:
                reasons[rows.start + row] = error.reason
                found.append([0] * len(_FIELDS))
        facts[rows] = found
        return rows, found != known

    saved = done = 0
    is_news, saved_at = False, time.monotonic()
    threads = min(usable_cores(), _MOST_THREADS)
    with progress("scanning", len(names)) as advance:
        try:
            for rows, differs in map_in_threads(work, _tasks(len(names), threads), threads):
                advance(rows.stop - rows.start)
                done, is_news = rows.stop, is_news or differs
                if store and is_news and time.monotonic() - saved_at > _SAVE_SECONDS:
                    store.add(names[saved:done], facts[saved:done])
                    saved, saved_at = done, time.monotonic()
        except KeyboardInterrupt:
            if store:
                store.add(names[saved:done], facts[saved:done])
            raise
    if store and is_news:
        store.replace(names, facts)
    return Measurements(facts[:, 3], facts[:, 4], facts[:, 5], dict(sorted(reasons.items())))


def _tasks(files: int, threads: int) -> Iterator[slice]:
    # A few long recordings are shared out one by one; many clips go in bulk.
    size = min(max(files // (64 * threads), 1), _MOST_FILES_A_TASK)
    return (slice(first, min(first + size, files)) for first in range(0, files, size))


def _facts(path: str | Path, known: list[int] | None) -> list[int]:
    stamp = [0, 0, 0]
    if known is not None:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            pass  # The probe will say why.
        if known[3] and stamp == known[:3]:
            return known
    header = probe(path)
    if model_samples(header.frames, header.rate) > MOST_SAMPLES:
        raise BadAudio(path, "is longer than 74 hours; split it")
    return [*stamp, *header]


class _Store:
    """Arrow files of what scans found. Bad files are always tried again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, names: pa.Array) -> np.ndarray:
        facts = np.zeros((len(names), len(_FIELDS)), np.int64)
        tables = []
        for part in reversed(self._parts()):
            # A damaged part costs only the time to measure its files again.
            with suppress(OSError, pa.ArrowInvalid):
                tables.append(pa.ipc.open_file(pa.memory_map(str(part))).read_all())
        if tables:
            table = pa.concat_tables(tables)
            rows = pc.index_in(names, value_set=table["name"])
            for column, name in enumerate(_FIELDS):
                facts[:, column] = table[name].take(rows).fill_null(0).to_numpy()
        return facts

    def add(self, names: pa.Array, facts: np.ndarray) -> None:
        table = pa.table([names, *facts.T], names=["name", *_FIELDS])
        part = self._folder / f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.arrow"
        with atomic(part) as partial, pa.ipc.new_file(str(partial), table.schema) as writer:
            writer.write_table(table)

    def replace(self, names: pa.Array, facts: np.ndarray) -> None:
        old = self._parts()
        self.add(names, facts)
        for part in old:
            part.unlink(missing_ok=True)

    def _parts(self) -> Sequence[Path]:
        return sorted(self._folder.glob("*.arrow"))
