"""The part of a scan that worker processes run. It imports little, so that they start quickly."""

import os
from contextlib import suppress

import numpy as np

from bestrq_jax.audio.reading import BadAudio, probe

# What is kept of a file: three numbers that change when it does, then its header.
FIELDS = ("size", "modified", "changed", "frames", "rate", "channels")

Task = tuple[list[str], np.ndarray]


def probe_files(task: Task) -> tuple[np.ndarray, dict[int, str]]:
    """`FIELDS` for each path, given those from an earlier scan; zeros and a reason if it is bad."""
    paths, known = task
    found, reasons = known.tolist(), {}
    for row, path in enumerate(paths):
        stamp = [0, 0, 0]
        with suppress(OSError):  # The probe will say why.
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if found[row][:3] != stamp or not found[row][3]:
            try:
                found[row] = [*stamp, *probe(path)]
            except BadAudio as error:
                found[row], reasons[row] = [0] * len(FIELDS), error.reason
    return np.array(found, np.int64), reasons
