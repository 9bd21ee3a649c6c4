"""Recordings that come with their clean versions: in a manifest's column, or in a twin folder."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.corpus import Corpus, LeftOut, Utterance
from bestrq_jax.data.labels import keep
from bestrq_jax.data.measuring import measure
from bestrq_jax.data.origin import MANIFEST_SUFFIXES, Origin
from bestrq_jax.data.sources import warn_left_out
from bestrq_jax.errors import UserError

CLEAN = "clean_wav"
"""After `find_pairs`, the clean file's path from the noisy one's folder, so that both can move."""

_COLUMN = re.compile(r"clean([\W_]*(wav|audio|file|path|filepath))?", re.IGNORECASE)
_TWINS = {"noisy": "clean", "Noisy": "Clean", "NOISY": "CLEAN"}
# Resampling one file of a pair may round its length.
_SLACK = SAMPLE_RATE // 1000


def may_hold_pairs(sources: str) -> bool:
    """Whether their names alone leave it open."""
    return any(word in sources.lower() for word in (*MANIFEST_SUFFIXES, "noisy"))


def clean_version(utterance: Utterance) -> Utterance | None:
    if not (listed := utterance.labels.get(CLEAN)):
        return None
    return replace(utterance, path=Path(os.path.normpath(utterance.path.parent / listed)))


def is_paired(corpus: Corpus) -> np.ndarray:
    if CLEAN not in corpus.label_names:
        return np.zeros(len(corpus), bool)
    return np.asarray(pc.not_equal(corpus.text[CLEAN], ""))[corpus.entry]


def find_pairs(corpus: Corpus) -> Corpus:
    """Fills `CLEAN` in. In a source of pairs, a row without a matching clean file is left out."""
    columns = [name for name in corpus.label_names if _COLUMN.fullmatch(name)]
    twins = [_twin(origin) for origin in corpus.origins]
    if not columns and not any(twins):
        return corpus
    listed, pairs = [""] * corpus.text.num_rows, {}
    for row, utterance in enumerate(corpus):
        origin, twin = corpus.origins[corpus.source[row]], twins[corpus.source[row]]
        cell = next(filter(None, map(utterance.labels.get, columns)), "")
        if twin or cell:
            noisy = utterance.path
            clean = twin / noisy.relative_to(origin.location) if twin else origin.resolve(cell)
            pairs[row] = noisy, clean
            is_absolute = cell.startswith("/")
            listed[corpus.entry[row]] = (
                cell if is_absolute else os.path.relpath(clean, noisy.parent)
            )
    if columns and not pairs:
        raise UserError(
            f'the column "{columns[0]}" of {corpus.origins[0].location} is empty. Name the clean'
            " files there or, if the audio is clean itself, remove the column."
        )
    text = corpus.text.drop_columns(columns)
    corpus = replace(corpus, text=text.append_column(CLEAN, pa.array(listed, pa.large_string())))
    faults = _faults(pairs)
    warn_left_out(list(faults.values()))
    if pairs and len(faults) == len(pairs):
        raise UserError(
            "no noisy file has a clean one of the same length; the warnings say why. Check the"
            " clean files' paths, and data.root."
        )
    paired = is_paired(corpus)
    # Such a row is noisy too, and must not be taken for clean speech.
    has_no_cell = ~paired & np.isin(corpus.source, corpus.source[paired])
    usable = ~has_no_cell & ~np.isin(np.arange(len(corpus)), list(faults))
    return keep(corpus, usable, "without a matching clean file")


def _twin(origin: Origin) -> Path | None:
    folder = origin.location
    name = re.sub("|".join(_TWINS), lambda found: _TWINS[found[0]], folder.name)
    twin = folder.parent / name
    return twin if origin.kind == "folder" and twin != folder and twin.is_dir() else None


def _faults(pairs: dict[int, tuple[Path, Path]]) -> dict[int, LeftOut]:
    """By row. An unreadable noisy file is left to the loader, which counts it."""
    places = {path: None for pair in pairs.values() for path in pair}
    found = measure(pa.array(map(str, places), pa.large_string()), str, None, "")
    lengths = dict(zip(places, found.samples.tolist(), strict=True))
    reasons = {path: found.reasons.get(place) for place, path in enumerate(places)}
    faults = {}
    for row, (noisy, clean) in pairs.items():
        if reasons[clean]:
            faults[row] = LeftOut(noisy, f"its clean file {clean} {reasons[clean]}")
        elif lengths[noisy] and abs(lengths[noisy] - lengths[clean]) > _SLACK:
            own, other = (f"{lengths[path] / SAMPLE_RATE:.3f} s" for path in (noisy, clean))
            faults[row] = LeftOut(noisy, f"lasts {own}, but its clean file {clean} lasts {other}")
    return faults
