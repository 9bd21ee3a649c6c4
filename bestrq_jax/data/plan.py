"""Which rows make up each update: a pure function of the seed and the manifest.

The plan knows nothing of devices, so a run reads the same data on any number of them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.buckets import fit_buckets

_TRAINING_PADDING = 0.04
# A remainder is shared out in pieces of this many rows, as each cut can add filler rows.
_PIECE_ROWS = 8
# Validation is short, so compiling another shape soon costs more than its padding.
_EVALUATION_PADDING, _EVALUATION_BUCKETS = 0.2, 4
_PADDING_CHEAPER_THAN_A_SHAPE = 300 * SAMPLE_RATE


class Bucket(NamedTuple):
    longest: int
    """In samples."""
    rows: int
    """The most that one group holds."""


class Group(NamedTuple):
    """Rows of one bucket."""

    bucket: int
    rows: Int[np.ndarray, " rows"]
    visits: Int[np.ndarray, " rows"]
    """How often each row was read before: the epoch, unless corpora are weighted."""


class Plan(Protocol):
    buckets: list[Bucket]
    seed: int | None
    """None in evaluation, where a row's randomness depends on the row alone."""

    def __len__(self) -> int: ...

    def __getitem__(self, update: int) -> list[Group]: ...


class EvaluationPlan:
    """Every row once, as a single update."""

    seed: int | None = None

    def __init__(
        self, samples: Int[np.ndarray, " rows"], most_buckets: int, *, final: bool = False
    ) -> None:
        self.final = final
        most = min(most_buckets, _EVALUATION_BUCKETS)
        cheap = _PADDING_CHEAPER_THAN_A_SHAPE / (samples.sum() + _PADDING_CHEAPER_THAN_A_SHAPE)
        edges, bucket_of = fit_buckets(samples, most, max(_EVALUATION_PADDING, cheap))
        members = [np.flatnonzero(bucket_of == bucket) for bucket in range(len(edges))]
        self.buckets = [Bucket(edge, len(rows)) for edge, rows in zip(edges, members, strict=True)]
        self._groups = [Group(i, rows, np.zeros_like(rows)) for i, rows in enumerate(members)]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, update: int) -> list[Group]:
        return self._groups


class _Span(NamedTuple):
    """A stretch of a bucket's shuffled rows."""

    bucket: int
    start: int
    stop: int


class _Pool(NamedTuple):
    """The rows of one source in one bucket, and how many of them an epoch takes."""

    rows: Int[np.ndarray, " rows"]
    quota: int
    seconds: float


class TrainingPlan:
    """An update is a group from one bucket or, for the buckets' remainders, several groups.

    Every epoch has the same number of updates, so any update is found without those before it.
    """

    def __init__(
        self,
        samples: Int[np.ndarray, " rows"],
        *,
        seconds_per_update: float | None = None,
        rows_per_update: int | None = None,
        epochs: int,
        seed: int,
        most_buckets: int,
        source: Int[np.ndarray, " rows"] | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        """An update's size is in seconds or in rows.

        `weights` are each `source`'s share of the audio; without them, each row counts once.
        """
        per_update = rows_per_update or seconds_per_update
        assert per_update
        piece = 1 if rows_per_update and rows_per_update < 4 * _PIECE_ROWS else _PIECE_ROWS
        self.seed: int | None = seed
        edges, bucket_of = fit_buckets(samples, most_buckets, _TRAINING_PADDING)
        self.buckets: list[Bucket] = []
        self._pools: list[list[_Pool]] = []
        self._whole: list[_Span] = []
        repeats = None if weights is None else _repeats(samples, source, weights)
        spare = []
        for bucket, edge in enumerate(edges):
            pools = _pools(np.flatnonzero(bucket_of == bucket), samples, source, repeats)
            rows = sum(pool.quota for pool in pools)
            mean = 1 if rows_per_update else sum(pool.seconds for pool in pools) / rows
            size = max(1, round(per_update / mean))
            self._pools.append(pools)
            self.buckets.append(Bucket(edge, min(size, rows)))
            self._whole += [_Span(bucket, i * size, (i + 1) * size) for i in range(rows // size)]
            for start in range(rows - rows % size, rows, piece):
                stop = min(start + piece, rows)
                spare.append((_Span(bucket, start, stop), mean * (stop - start)))
        self._mixed = _share_out(spare, per_update)
        self.updates_per_epoch = len(self._whole) + len(self._mixed)
        self.rows_per_epoch = sum(pool.quota for pools in self._pools for pool in pools)
        self.seconds_per_epoch = sum(pool.seconds for pools in self._pools for pool in pools)
        self._epochs = epochs
        self._epoch = lru_cache(maxsize=1)(self._shuffle)

    def __len__(self) -> int:
        return self._epochs * self.updates_per_epoch

    def __getitem__(self, update: int) -> list[Group]:
        epoch, place = divmod(update, self.updates_per_epoch)
        order, shuffled = self._epoch(epoch)
        index, whole = order[place], len(self._whole)
        spans = [self._whole[index]] if index < whole else self._mixed[index - whole]
        return [Group(bucket, *shuffled[bucket][:, start:stop]) for bucket, start, stop in spans]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, list[Int[np.ndarray, "2 rows"]]]:
        rng = np.random.default_rng([self.seed or 0, epoch])
        shuffled = []
        for pools in self._pools:
            drawn = np.concatenate([self._draw(pool, epoch) for pool in pools], axis=1)
            shuffled.append(drawn.take(rng.permutation(drawn.shape[1]), axis=1))
        return rng.permutation(self.updates_per_epoch), shuffled

    def _draw(self, pool: _Pool, epoch: int) -> Int[np.ndarray, "2 quota"]:
        """The epoch's stretch of an endless round of the pool, as rows and their visits."""
        if pool.quota == len(pool.rows):
            return np.stack([pool.rows, np.full_like(pool.rows, epoch)])
        visits, places = np.divmod(epoch * pool.quota + np.arange(pool.quota), len(pool.rows))
        rows = np.random.default_rng([self.seed or 0, len(pool.rows)]).permutation(pool.rows)
        return np.stack([rows[places], visits], dtype=np.int32)


def _repeats(
    samples: np.ndarray, source: np.ndarray | None, weights: Sequence[float]
) -> Float[np.ndarray, " sources"]:
    """How often an epoch, which keeps its length, goes through each source."""
    assert source is not None
    held = np.bincount(source, samples, minlength=len(weights))
    return np.divide(weights, sum(weights)) * held.sum() / held


def _pools(
    rows: np.ndarray, samples: np.ndarray, source: np.ndarray | None, repeats: np.ndarray | None
) -> list[_Pool]:
    rows = rows.astype(np.int32)
    parts = [(rows, 1.0)]
    if source is not None and repeats is not None:
        parts = [(rows[source[rows] == index], repeat) for index, repeat in enumerate(repeats)]
    pools = []
    for part, repeat in parts:
        if len(part):
            quota = max(1, round(len(part) * repeat))
            pools.append(_Pool(part, quota, quota * samples[part].mean() / SAMPLE_RATE))
    return pools


def _share_out(spare: list[tuple[_Span, float]], per_update: float) -> list[list[_Span]]:
    """Deals spans, each with its seconds or rows, into updates of about equal size."""
    if not spare:
        return []
    spans, sizes = zip(*spare, strict=True)
    count = max(1, round(sum(sizes) / per_update))
    update_of = (np.cumsum(sizes) - np.divide(sizes, 2)) * count // sum(sizes)
    updates: dict[float, dict[int, _Span]] = {}
    for update, span in zip(update_of, spans, strict=True):
        joined = updates.setdefault(update, {})
        joined[span.bucket] = joined.get(span.bucket, span)._replace(stop=span.stop)
    return [list(joined.values()) for joined in updates.values()]
