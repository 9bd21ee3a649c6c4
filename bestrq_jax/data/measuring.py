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

from bestrq_jax.audio.reading import model_samples
from bestrq_jax.console import progress
from bestrq_jax.data.files import atomic
from bestrq_jax.data.parallel import map_in_order, usable_cores
from bestrq_jax.data.probing import FIELDS, probe_files

_SAVE_SECONDS = 10
_MOST_FILES_A_TASK = 512
_MOST_WORKERS = 16
_FILES_FOR_PROCESSES = 20_000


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
    names: pa.Array, resolve: Callable[[str], str], cache: Path | None, key: str
) -> Measurements:
    """Probes each file, unless `cache` has it under `key` with the same size and times."""
    store = cache and _Store(cache / hashlib.sha256(os.fsencode(key)).hexdigest()[:16])
    facts = store.recall(names) if store else np.zeros((len(names), len(FIELDS)), np.int64)
    reasons: dict[int, str] = {}
    saved = done = 0
    is_news, saved_at = False, time.monotonic()
    with progress("scanning", len(names)) as advance:
        try:
            for found, why in _probe_all(names, resolve, facts):
                first, done = done, done + len(found)
                is_news = is_news or not np.array_equal(found, facts[first:done])
                facts[first:done] = found
                reasons |= {first + row: reason for row, reason in why.items()}
                advance(len(found))
                if store and is_news and time.monotonic() - saved_at > _SAVE_SECONDS:
                    store.add(names[saved:done], facts[saved:done])
                    saved, saved_at = done, time.monotonic()
        except KeyboardInterrupt:
            if store:
                store.add(names[saved:done], facts[saved:done])
            raise
    if store and is_news:
        store.replace(names, facts)
    return Measurements(facts[:, 3], facts[:, 4], facts[:, 5], reasons)


def _probe_all(
    names: pa.Array, resolve: Callable[[str], str], known: np.ndarray
) -> Iterator[tuple[np.ndarray, dict[int, str]]]:
    workers = min(usable_cores(), _MOST_WORKERS)
    # A few long recordings are shared out one by one; many clips go in bulk.
    size = min(max(len(names) // (64 * workers), 1), _MOST_FILES_A_TASK)
    tasks = (
        (list(map(resolve, names[at : at + size].to_pylist())), known[at : at + size])
        for at in range(0, len(names), size)
    )
    # Reading a header is mostly Python, which threads do not share out. Processes take longer
    # to start than a small scan takes to finish.
    processes = workers > 1 and len(names) >= _FILES_FOR_PROCESSES
    return map_in_order(probe_files, tasks, workers, processes=processes)


class _Store:
    """Arrow files of what scans found. Bad files are always tried again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, names: pa.Array) -> np.ndarray:
        facts = np.zeros((len(names), len(FIELDS)), np.int64)
        tables = []
        for part in reversed(self._parts()):
            # A damaged part costs only the time to measure its files again.
            with suppress(OSError, pa.ArrowInvalid):
                tables.append(pa.ipc.open_file(pa.memory_map(str(part))).read_all())
        if tables:
            table = pa.concat_tables(tables)
            rows = pc.index_in(names, value_set=table["name"])
            for column, name in enumerate(FIELDS):
                facts[:, column] = table[name].take(rows).fill_null(0).to_numpy()
        return facts

    def add(self, names: pa.Array, facts: np.ndarray) -> None:
        table = pa.table([names, *facts.T], names=["name", *FIELDS])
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
