"""Classes of whole utterances: where they come from, and holding out a part of each."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from bestrq_jax.console import say, some
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError

RECORDING = "recording"
"""The column in which a manifest may name each utterance's session."""

_FILE = "labels.json"
_HELD_OUT_SHARE = 0.1
_FEWEST_UNITS = 3
_SPLIT_NAME = re.compile(r"(?i)(train(ing)?|dev|val|valid(ation)?|eval|test(ing)?)([\W_].*)?")

Codes = Int[np.ndarray, " rows"]


def save_classes(assets: Path, names: Sequence[str]) -> None:
    with atomic(assets / _FILE) as partial:
        partial.write_text(json.dumps(list(names), indent=0) + "\n")


def load_classes(assets: Path) -> list[str]:
    try:
        return json.loads((assets / _FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {assets / _FILE}, the run's classes: {error}.") from None


def classes_of(corpus: Corpus, column: str) -> list[str]:
    return sorted(pc.unique(corpus.text[column].take(corpus.entry)).to_pylist())


def with_folder_classes(corpus: Corpus, column: str, splits: Collection[str] = ()) -> Corpus:
    """Where a folder gives no `column`, a file's class is its subfolder, below any of `splits`."""
    folders = [source for source, origin in enumerate(corpus.origins) if origin.kind == "folder"]
    if not folders:
        return corpus
    text = corpus.text
    cells = text[column].to_pylist() if column in corpus.label_names else [""] * len(text)
    for source in folders:
        entries = corpus.entry[corpus.source == source]
        if not any(cells[entry] for entry in entries):
            paths = text["wav"].take(entries).to_pylist()
            found = _subfolders(corpus.origins[source].location, paths, splits, column)
            for entry, name in zip(entries, found, strict=True):
                cells[entry] = name
    columns = dict(zip(text.column_names, text.columns, strict=True))
    return replace(corpus, text=pa.table(columns | {column: pa.array(cells, pa.large_string())}))


def _subfolders(folder: Path, paths: list[str], splits: Collection[str], column: str) -> list[str]:
    remedy = f"Give a folder with one subfolder a class, or a manifest with the column {column}."
    found = []
    for path in paths:
        split = next((split for split in splits if path.startswith(f"{split}/")), "")
        name, below, _ = path.removeprefix(f"{split}/").partition("/")
        if not below:
            raise UserError(f"{folder / path} lies in no class's subfolder. {remedy}")
        found.append(name)
    names = sorted(set(found))
    if 2 * sum(bool(_SPLIT_NAME.fullmatch(name)) for name in names) > len(names):
        raise UserError(f"{folder} holds {some(names)}, which are not classes. {remedy}")
    say(f"Taking {column} from the subfolders of {folder}: {some(names)}.")
    return found


def split_classes(corpus: Corpus, column: str, parts: int) -> tuple[list[Corpus], list[str]]:
    """The rest, then `parts` tenths of each class; and the classes that share their recordings.

    Each class is dealt out in the largest units of which it has three: sessions, files,
    utterances, or the windows of long ones. The choice depends on the list of rows alone.
    """
    files = _codes(corpus, corpus.text["wav"])
    levels = [_codes(corpus, _sessions(corpus)), files, corpus.entry, np.arange(len(corpus))]
    # One order for all classes, so that those which share a session tend to hold it out together.
    rng = np.random.default_rng(0)
    levels = [rng.permutation(codes.max() + 1)[codes] for codes in levels]
    classes = corpus.text[column].combine_chunks().dictionary_encode()
    codes = classes.indices.to_numpy()[corpus.entry]
    order, part_of, flattered = np.argsort(codes, kind="stable"), np.zeros(len(corpus), int), []
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        for level, units in enumerate(levels):  # noqa: B007
            distinct, unit_of = np.unique(units[rows], return_inverse=True)
            if len(distinct) >= _FEWEST_UNITS:
                break
        part_of[rows] = _deal(np.bincount(unit_of, corpus.samples[rows]), parts)[unit_of]
        if level > 1 or (level == 1 and len(distinct) == len(rows)):
            flattered.append(classes.dictionary[codes[rows[0]]].as_py())
    return [corpus.take(part_of == part) for part in range(parts + 1)], sorted(flattered)


def _deal(sizes: np.ndarray, parts: int) -> Int[np.ndarray, " units"]:
    """Each unit's part. The largest stays in part 0, which is never empty."""
    others = np.delete(np.arange(len(sizes)), sizes.argmax())
    each = max(1, round(_HELD_OUT_SHARE * len(sizes)))
    held = others[: parts * each]
    part_of = np.zeros(len(sizes), int)
    part_of[held] = 1 + np.arange(len(held)) // each
    return part_of


def _sessions(corpus: Corpus) -> pa.ChunkedArray:
    """A manifest's own, a LibriSpeech chapter wherever it lies, or else the file's folder."""
    paths = pc.replace_substring_regex(corpus.text["wav"], r"\b(\d+-\d+)-\d+\.\w+$", r"\1/")
    folders = pc.replace_substring_regex(paths, r"[^/\\]*$", "")
    if RECORDING not in corpus.label_names:
        return folders
    return pc.if_else(pc.equal(corpus.text[RECORDING], ""), folders, corpus.text[RECORDING])


def _codes(corpus: Corpus, cells: pa.ChunkedArray) -> Codes:
    """The same number for the rows of one source that have the same cell."""
    codes = cells.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    return codes[corpus.entry] * len(corpus.origins) + corpus.source
