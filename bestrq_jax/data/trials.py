"""Lists of verification trials: VoxCeleb's `1 a.wav b.wav`, and Kaldi's `a b target`."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bestrq_jax.audio.reading import AUDIO_SUFFIXES
from bestrq_jax.data.sheets import column_names, not_utf8
from bestrq_jax.errors import UserError

_WORDS = {"target": True, "nontarget": False, "tgt": True, "imp": False}
_LABELS = _WORDS | {"1": True, "0": False, "true": True, "false": False}
_HEADINGS = {"label", "key"}
_SEPARATORS = "\t;,"
_LONGEST_LINE = 2**14
_FORMS = "Write each as `1 a.wav b.wav` with 1 or 0, or as `a b target` with target or nontarget."


class Trial(NamedTuple):
    line: int
    first: str
    second: str
    same: bool


def holds_trials(path: Path) -> bool:
    """Tells a list of trials from audio, and from a manifest, whose header names the audio."""
    # Unlike Path's, this function accepts an overlong name, as a list of sources may be.
    if not os.path.isfile(path) or path.suffix.lower() in AUDIO_SUFFIXES:  # noqa: PTH113
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = filter(str.strip, file.read(_LONGEST_LINE).splitlines())
    cells = _cells(next(lines, ""))
    return (_is_trial(cells) or _is_header(cells)) and "wav" not in column_names(cells)


def read_trials(path: Path) -> list[Trial]:
    rows = list(_rows(path))
    if not rows:
        raise UserError(f"{path} lists no trials. {_FORMS}")
    column = _label_column(path, rows)
    trials = []
    for line, cells in rows:
        label = cells.pop(column)
        if label.lower() not in _LABELS:
            raise UserError(f'{path}, line {line}: "{label}" is not a label. {_FORMS}')
        trials.append(Trial(line, cells[0], cells[1], _LABELS[label.lower()]))
    return trials


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    started = False
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if not line.strip(f' \n"{_SEPARATORS}'):
                    continue
                if _is_trial(cells := _cells(line)) and (started or not _is_header(cells)):
                    yield number, cells
                elif started or not _is_header(cells):
                    raise UserError(f"{path}, line {number} is not a trial. {_FORMS}")
                started = True
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def _cells(line: str) -> list[str]:
    """Names may hold spaces if they are quoted, or if something else separates them."""
    line = line.strip()
    for separator in [*filter(line.__contains__, _SEPARATORS), " "]:
        text = line.replace("\t", " ") if separator == " " else line
        found = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        cells = list(filter(None, map(str.strip, found)))
        if _is_trial(cells) or _is_header(cells):
            break
    return cells


def _is_trial(cells: list[str]) -> bool:
    return len(cells) == 3 and (cells[0].lower() in _LABELS or cells[2].lower() in _LABELS)


def _is_header(cells: list[str]) -> bool:
    return len(cells) == 3 and bool({cells[0].lower(), cells[2].lower()} & _HEADINGS)


def _label_column(path: Path, rows: list[tuple[int, list[str]]]) -> int:
    """Judged over the whole file, as utterances may be named 0 and 1."""
    first, last = (sum(cells[at].lower() in _LABELS for _, cells in rows) for at in (0, 2))
    if first == last and rows[0][1][2].lower() not in _WORDS:
        raise UserError(f"{path} has labels in both its first column and its last. {_FORMS}")
    return 0 if first > last else 2
