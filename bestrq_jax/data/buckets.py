"""Duration buckets, fitted to a corpus so that few shapes waste little on padding."""

import numpy as np
from jaxtyping import Int

# Two encoder frames, to which padded lengths are rounded in any case.
_GRAIN = 1280
_MAX_CELLS = 768


def fit_buckets(
    samples: Int[np.ndarray, " rows"], most: int, padding: float
) -> tuple[list[int], Int[np.ndarray, " rows"]]:
    """The fewest buckets, up to `most`, that pad no more than the share `padding`.

    Returns the longest length that each bucket holds, and each row's bucket.
    """
    grain = _GRAIN * (int(samples.max()) // (_GRAIN * _MAX_CELLS) + 1)
    cell_of_row = (samples // grain).astype(np.int16)
    counts = np.bincount(cell_of_row)
    cells = np.flatnonzero(counts)
    tops, below = (cells + 1) * grain, np.concatenate([[0], np.cumsum(counts[cells])])

    # cost[i, j] is the padded size of one bucket that holds the cells from i to j.
    cost = ((below[None, 1:] - below[:-1, None]) * tops).astype(float)
    cost[np.tril_indices(len(cells), -1)] = np.inf
    best = cost[0]
    starts: list[np.ndarray] = []
    allowed = samples.sum(dtype=np.int64) / (1 - padding)
    while len(starts) + 1 < min(most, len(cells)) and best[-1] > allowed:
        with_one_more = np.concatenate([[np.inf], best[:-1]])[:, None] + cost
        starts.append(with_one_more.argmin(0))
        best = with_one_more.min(0)

    ends = [len(cells) - 1]
    for start in reversed(starts):
        ends.insert(0, start[ends[0]] - 1)
    bucket_of_cell = np.searchsorted(cells[ends], np.arange(len(counts))).astype(np.int8)
    return [int(top) - 1 for top in tops[ends]], bucket_of_cell[cell_of_row]
