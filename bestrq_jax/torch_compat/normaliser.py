"""The normaliser's statistics, which SpeechBrain keeps outside its state dicts."""

from typing import Any

import numpy as np

from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Pair

PRETRAINING_FILE, FINE_TUNING_FILE = "normalizer", "normalize"
COUNT = "normalizer.count"
PAIRS = (
    Pair("encoder.normaliser.frames", COUNT),
    Pair("encoder.normaliser.mean", "normalizer.glob_mean"),
    Pair("encoder.normaliser.std", "normalizer.glob_std"),
)

# SpeechBrain blends each training batch into global statistics by its share of the count, and no
# option stops that for a caller who passes no epoch. Against this count, the share rounds to zero.
FROZEN_COUNT = 2**60


def states(ours: Arrays, *, fixed: bool, imported_count: Any = None) -> dict[str, dict[str, Any]]:
    """The state for each of the two files. `ours` is the normaliser's part of the name table."""
    count = FROZEN_COUNT if fixed else int(ours["count"])
    usable = ours | {"count": count}
    # Pretraining's file repeats what an import found, even empty statistics, on which a global
    # normaliser would crash. Fine-tuning's file never has those.
    if imported_count is not None:
        as_found = ours | {"count": int(imported_count)}
    elif count == 0:
        as_found = {key: np.zeros(0, np.float32) for key in ours} | {"count": 0}
    else:
        as_found = usable
    return {PRETRAINING_FILE: as_found, FINE_TUNING_FILE: usable}


def read(origin: Source) -> Arrays:
    """Normalising each utterance by itself needs no file."""
    names = (PRETRAINING_FILE, FINE_TUNING_FILE)
    return origin.tensors(*names) if origin.find(*names) else {}


def with_statistics(tensors: Arrays, mels: int) -> Arrays:
    """Where a checkpoint has no statistics, puts in those of a new model of ours."""
    if np.any(tensors.get(COUNT, 0)):
        return tensors
    return tensors | {
        COUNT: np.zeros(()),
        "normalizer.glob_mean": np.zeros(mels),
        "normalizer.glob_std": np.ones(mels),
    }
