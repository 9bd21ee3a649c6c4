"""A corpus's label columns."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.errors import UserError

TRANSCRIPT = "wrd"


def labelled(corpus: Corpus, column: str) -> Corpus:
    """The rows that have a value in `column`. The others are counted in a warning."""
    if column not in corpus.label_names:
        has = ", ".join(corpus.label_names) or "no labels"
        raise UserError(
            f'{corpus.origins[0].location} has no column "{column}"; it has {has}. Give a manifest'
            " with that column, or a folder in LibriSpeech's layout."
        )
    cells = pc.utf8_trim_whitespace(corpus.text[column])
    kept = pc.not_equal(cells, "").fill_null(False).to_numpy()[corpus.entry]
    if not kept.any():
        raise UserError(f'the column "{column}" of {corpus.origins[0].location} is empty.')
    return keep(corpus, kept, f"without a value in {column}")


def keep(corpus: Corpus, kept: np.ndarray, why: str) -> Corpus:
    if kept.all():
        return corpus
    first = corpus[int(np.argmin(kept))].id
    warn(f"left out {(~kept).sum():,} of {len(corpus):,} utterances {why}, as {first}.")
    return corpus.take(kept)


def cells(corpus: Corpus, column: str) -> Iterator[str]:
    """Each row's value, a block at a time."""
    for entries in np.array_split(corpus.entry, len(corpus) // 65536 + 1):
        yield from corpus.text[column].take(entries).to_pylist()
