"""Which rows of a corpus are trained on, and which are held out."""

import math
from dataclasses import dataclass

import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.errors import UserError

HELD_OUT_SHARE = 0.05
HELD_OUT_SECONDS = 2 * 3600
_MOST_CANDIDATES = 100_000


@dataclass(frozen=True)
class DurationReport:
    """Utterances that were left out or split, and the seconds that they hold."""

    too_short: int
    too_short_seconds: float
    too_long: int
    too_long_seconds: float
    split: int
    # What the split ones became.
    windows: int


def fit_durations(
    corpus: Corpus, *, min_seconds: float, max_seconds: float, split_long: bool
) -> tuple[Corpus, DurationReport]:
    """Keeps the rows within both bounds, inclusive.

    With `split_long`, a longer row becomes the fewest equal windows that fit. They cover all of it
    and are all kept, even where a minimum above half the maximum is more than they reach.
    """
    shortest = round(min_seconds * SAMPLE_RATE)
    longest = round(min(max_seconds * SAMPLE_RATE, 2**62))
    if longest < max(shortest, 1):
        raise UserError(
            f"data.max_seconds is {max_seconds:g}. It must be above 0 and at least "
            f"data.min_seconds, which is {min_seconds:g}."
        )
    short, long = corpus.samples < shortest, corpus.samples > longest
    long_rows = int(long.sum()), int(corpus.samples[long].sum()) / SAMPLE_RATE
    short_rows = int(short.sum()), int(corpus.samples[short].sum()) / SAMPLE_RATE
    if not split_long or not long.any():
        kept = corpus.take(~(short | long)) if short.any() or long.any() else corpus
        return kept, DurationReport(*short_rows, *long_rows, 0, 0)
    counts = (~short).astype(np.int32)
    counts[long] = -(-corpus.samples[long] // longest)
    report = DurationReport(*short_rows, 0, 0.0, long_rows[0], int(counts[long].sum()))
    return _split(corpus, counts), report


def crop(corpus: Corpus, seconds: float | None) -> Corpus:
    """Each row as the fewest equal pieces of up to `seconds`, if those are given."""
    if not seconds:
        return corpus
    return fit_durations(corpus, min_seconds=0, max_seconds=seconds, split_long=True)[0]


def _split(corpus: Corpus, counts: np.ndarray) -> Corpus:
    """Each row as `counts` equal windows."""
    result = corpus.take(np.repeat(np.arange(len(corpus), dtype=np.int32), counts))
    rows = np.flatnonzero(np.repeat(counts > 1, counts))
    counts = counts[counts > 1]
    parts = np.repeat(counts, counts)
    window = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    whole = result.samples[rows]
    begin = whole * window // parts
    result.samples[rows] = whole * (window + 1) // parts - begin
    result.start[rows] += begin.astype(np.uint32)
    result.window[rows] = window
    result.to_end[rows] &= window == parts - 1
    return result


def hold_out(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """(train, valid): about 5% of the audio, at least one row and at most two hours.

    The choice depends on the rows' order and lengths alone. A file's windows stay on one side,
    unless no file is small enough to be held out whole.
    """
    if len(corpus) < 2:
        raise UserError(
            f"The training data holds {len(corpus)} usable utterance(s), too few to hold one out. "
            "Add audio, or give data.valid."
        )
    total, most = int(corpus.samples.sum()), HELD_OUT_SECONDS * SAMPLE_RATE
    target = min(int(total * HELD_OUT_SHARE), most)
    firsts = np.flatnonzero(np.r_[True, corpus.entry[1:] != corpus.entry[:-1], True])
    held = _choose(corpus.samples, firsts, target, largest=min(total // 4, most))
    if corpus.samples[held].sum() <= target // 2:
        held = _choose(corpus.samples, np.arange(len(corpus) + 1), target, largest=total // 2)
    return corpus.take(~held), corpus.take(held)


def _choose(samples: np.ndarray, edges: np.ndarray, target: int, largest: int) -> np.ndarray:
    """A mask of the groups of rows that fit in `target`.

    If they fill no more than half of it, the smallest other joins them, up to `largest` in all.
    """
    groups = len(edges) - 1
    # Steps of the golden ratio spread any number of picks evenly over speakers and sources.
    step = round(groups * 0.618034)
    while math.gcd(step, groups) != 1:
        step += 1
    held, room = np.zeros(len(samples), bool), target
    smallest, fallback = largest + 1, slice(0)
    for turn in range(1, min(groups, _MOST_CANDIDATES) + 1):
        group = turn * step % groups
        rows = slice(edges[group], edges[group + 1])
        size = int(samples[rows].sum())
        if size <= room:
            held[rows] = True
            room -= size
        elif size < smallest:
            smallest, fallback = size, rows
        if room < target // 100:
            break
    if target - room <= min(target // 2, largest - smallest):
        held[fallback] = True
    return held
