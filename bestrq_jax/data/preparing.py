"""A manifest of whatever sources hold, with every file opened, and an account of what they hold."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.console import say
from bestrq_jax.data.corpus import Corpus, Listing, join
from bestrq_jax.data.files import atomic
from bestrq_jax.data.origin import Origin, file_digest, split_sources
from bestrq_jax.data.sheets import write_csv
from bestrq_jax.data.sources import list_sources
from bestrq_jax.errors import UserError

_ROWS_AT_ONCE = 50_000


def prepare(sources: str, out: Path, *, root: str | None = None, splits: str | None = None) -> str:
    """Writes `out`, and beside it a list of what was left out. Returns a summary."""
    paths = split_sources(sources)
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out is {out}. Give the name of a file that ends in .csv.")
    if out.resolve() in [path.resolve() for path in paths]:
        raise UserError(f"--out would overwrite the source {out}. Give another name.")
    cache = out.with_name(f".{out.name}.scan")
    listings = list_sources(paths, root=root, splits=splits, cache=cache, verify=True)
    formats = _formats(listings)
    corpus = join(listings)
    _write_manifest(corpus, out, written=cache / "written.sha256")
    report = out.with_suffix(".left_out.csv")
    if corpus.left_out:
        write_csv(report, ["file", "reason"], ((str(path), why) for path, why in corpus.left_out))
    else:
        report.unlink(missing_ok=True)
    marks = {"shortest": 0, "5%": 5, "median": 50, "95%": 95, "longest": 100}
    lengths = zip(marks, np.percentile(corpus.samples, list(marks.values())), strict=True)
    left_out = f"{len(corpus.left_out):,}, listed in {report}" if corpus.left_out else "none"
    return (
        f"{out}: {len(corpus):,} utterances, {describe_time(corpus.seconds)}\n"
        f"durations: {', '.join(f'{mark} {n / SAMPLE_RATE:.2f} s' for mark, n in lengths)}\n"
        f"files: {formats}\n"
        f"labels: {', '.join(corpus.label_names) or 'none'}\n"
        f"left out: {left_out}"
    )


def describe_time(seconds: float) -> str:
    hours = f"{seconds / 3600:,.2f} hours"
    return hours if seconds >= 3600 else f"{hours} ({seconds:,.1f} s)"


def _formats(listings: Sequence[Listing]) -> str:
    counts = sum((Counter(listing.formats) for listing in listings), Counter())
    return ", ".join(
        f"{files:,} at {rate} Hz {'mono' if channels == 1 else f'with {channels} channels'}"
        for (rate, channels), files in counts.most_common()
    )


def _write_manifest(corpus: Corpus, out: Path, written: Path) -> None:
    """`written` holds the digest of our last manifest, which alone may be replaced unsaved."""
    has_segments = bool(corpus.start.any() or not corpus.to_end.all())
    header = ["ID", "duration", "wav", *["offset"] * has_segments, *corpus.label_names]
    with atomic(out) as partial:
        write_csv(partial, header, _rows(corpus, out.parent.resolve(), has_segments))
        digest = file_digest(partial)
        known = [digest]
        with suppress(FileNotFoundError):
            known.append(written.read_text())
        if out.exists() and file_digest(out) not in known:
            names = (out.with_name(f"{out.name}.{number}.bak") for number in count(1))
            backup = out.rename(next(name for name in names if not name.exists()))
            say(f"{out} was written or edited elsewhere, and is kept as {backup}")
    written.parent.mkdir(exist_ok=True)
    written.write_text(digest)


def _rows(corpus: Corpus, folder: Path, has_segments: bool) -> Iterator[Sequence[str | float]]:
    ids = corpus.text["ID"].chunk(0)
    unique = _unique_ids(ids)
    spell = [_speller(origin, folder) for origin in corpus.origins]
    for first in range(0, len(corpus), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        text = corpus.text[rows].to_pydict()
        places = zip(corpus.source[rows].tolist(), text["wav"], strict=True)
        columns: list[Sequence[str | float]] = [
            [unique.get(row, name) for row, name in enumerate(text["ID"], first)],
            (corpus.samples[rows] / SAMPLE_RATE).tolist(),
            [spell[source](listed) for source, listed in places],
        ]
        if has_segments:
            spans = zip(corpus.start[rows].tolist(), corpus.to_end[rows], strict=True)
            columns.append([at / SAMPLE_RATE if at or not to_end else "" for at, to_end in spans])
        columns += [[cell or "" for cell in text[name]] for name in corpus.label_names]
        yield from zip(*columns, strict=True)


def _unique_ids(ids: pa.Array) -> dict[int, str]:
    """New names for the rows that repeat an ID, which SpeechBrain would refuse."""
    codes = ids.dictionary_encode().indices.to_numpy()
    repeats = np.ones(len(ids), bool)
    repeats[np.unique(codes, return_index=True)[1]] = False
    return {row: f"{ids[row]}#{row + 1}" for row in np.flatnonzero(repeats).tolist()}


def _speller(origin: Origin, folder: Path) -> Callable[[str], str]:
    """Paths under the manifest's folder are relative, so that the two can move together."""
    inside, location = f"{folder}/", f"{origin.location}/"

    def spell(listed: str) -> str:
        path = location + listed if origin.kind == "folder" else str(origin.resolve(listed))
        path = path.removeprefix(inside)
        # Nothing then takes the name for a formula, a variable or a home folder.
        return path if path[0].isalnum() or path[0] == "/" else f"./{path}"

    return spell
