"""Sentences, from text files, manifests and LibriSpeech's folders. No audio need be there."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from bestrq_jax.data.corpus import Corpus, Listing, join
from bestrq_jax.data.folders import TEXT
from bestrq_jax.data.labels import TRANSCRIPT, cells, labelled
from bestrq_jax.data.origin import MANIFEST_SUFFIXES, locate, split_sources
from bestrq_jax.data.sheets import LINES_ABOVE_HEADER, column_names, not_utf8, read_csv
from bestrq_jax.data.sheets_json import read_json
from bestrq_jax.data.sources import load_source
from bestrq_jax.errors import UserError

SAMPLES_A_TOKEN = 160
"""The length that a token has in a corpus, so that the batch plan serves text as it is."""
LONGEST_LINE = 100_000

_LINES_A_CHUNK = 100_000
_REMEDY = "Give a text file with one sentence a line, or a manifest."


def read_sentences(sources: str, splits: str | None = None) -> Iterator[str]:
    """Those of comma-separated `sources`. A text file is never held whole."""
    for path in _paths(sources):
        yield from _sentences(path, splits)


def load_text(sources: str, splits: str | None = None) -> Corpus:
    """A row for each sentence, with a length that is yet to be measured."""
    return join([_listing(path, splits) for path in _paths(sources)])


def _paths(sources: str) -> list[Path]:
    paths = split_sources(sources)
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. {_REMEDY}")
        # Looking at a pipe's first line would take it away, and a run reads its text again.
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{path} is not a plain file. Save the text, and give that file.")
    return paths


def _listing(path: Path, splits: str | None) -> Listing:
    sentences, chunks = _sentences(path, splits), []
    while chunk := list(islice(sentences, _LINES_A_CHUNK)):
        chunks.append(pa.array(chunk, TEXT))
    rows = sum(map(len, chunks))
    text = {
        "ID": pa.chunked_array([pa.array(np.arange(1, rows + 1)).cast(TEXT)]),
        "wav": pa.chunked_array([pa.repeat(pa.scalar("-", TEXT), rows)]),
        TRANSCRIPT: pa.chunked_array(chunks),
    }
    zeros = np.zeros(rows, np.int64)
    return Listing(locate(path, None), text, zeros, zeros, np.ones(rows, bool), [], {})


def _sentences(path: Path, splits: str | None) -> Iterator[str]:
    found = False
    for sentence in filter(None, map(str.strip, _texts(path, splits))):
        found = True
        yield sentence
    if not found:
        raise UserError(f"{path} holds no text. {_REMEDY}")


def _texts(path: Path, splits: str | None) -> Iterator[str]:
    if path.is_dir():
        if not any(path.rglob("*.trans.txt")) and not splits:
            raise UserError(f"{path} is a folder, but not in LibriSpeech's layout. {_REMEDY}")
        return cells(labelled(load_source(path, splits=splits), TRANSCRIPT), TRANSCRIPT)
    if not _is_manifest(path):
        return _lines(path)
    columns = (read_json(path) if "json" in path.suffix.lower() else read_csv(path)).columns
    if TRANSCRIPT not in columns:
        raise UserError(f'{path} has no column "{TRANSCRIPT}"; it has {", ".join(columns)}.')
    return (cell for chunk in columns[TRANSCRIPT].chunks for cell in chunk.to_pylist())


def _is_manifest(path: Path) -> bool:
    suffixes = path.name.lower().removesuffix(".gz").rpartition(".")
    if f".{suffixes[2]}" in set(MANIFEST_SUFFIXES) - {".txt"}:
        if _is_gzipped(path):
            raise UserError(f"{path} is a compressed manifest. Unpack it first.")
        return True
    # Spreadsheets save tab-separated values as .txt. Below the top, commas may be a sentence's.
    lines = list(filter(str.strip, islice(_lines(path), LINES_ABOVE_HEADER)))
    rows = (re.split("\t" if number else "[,;\t|]", line) for number, line in enumerate(lines))
    return any({"wav", TRANSCRIPT} <= set(column_names(cells)) for cells in rows)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open(path: Path) -> TextIO:
    if _is_gzipped(path):
        return gzip.open(path, "rt", encoding="utf-8")
    return path.open(encoding="utf-8")


def _lines(path: Path) -> Iterator[str]:
    try:
        with _open(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if "\0" in line:
                    raise not_utf8(path)
                if len(line.rstrip("\n")) > LONGEST_LINE:
                    raise UserError(
                        f"{path}, line {number}: over {LONGEST_LINE:,} characters. Put one"
                        " sentence on each line."
                    )
                # Files that were joined keep their byte order marks.
                yield line.replace("\ufeff", "")
    except UnicodeDecodeError:
        raise not_utf8(path) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
