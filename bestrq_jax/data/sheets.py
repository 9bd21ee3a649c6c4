"""CSV as programs and spreadsheets save it, read as columns of text and written to stay text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bestrq_jax.audio.reading import AUDIO_SUFFIXES
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError

# Our name for a column, and other names for it in order of preference.
_ALIASES = {
    "ID": ("id", "utt_id", "utterance_id"),
    "wav": (
        *("wav", "audio_filepath", "audio_path", "wav_path", "file_path", "filepath", "path"),
        *("audio", "audio_file", "wav_filename", "file_name", "filename", "file"),
        *("noisy_wav", "noisy_audio", "noisy_file", "noisy_path", "noisy_filepath", "noisy"),
    ),
    "duration": ("duration", "length", "duration_s", "duration_sec", "duration_seconds", "seconds"),
    "spk_id": ("spk_id", "speaker_id", "speaker"),
    "wrd": ("wrd", "words", "text", "transcript", "transcription", "sentence"),
    **{name: (name,) for name in ("start", "stop", "end", "offset")},
}
_SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 50
# What a spreadsheet would run as a formula, or rewrite as a number, date or truth value. A plain
# integer survives. Such a cell is written after an apostrophe, which reading takes off again.
_NOT_TEXT = (
    r"'*(?:[=+@\s-]|(?:0\d+|\d{12,}|[\d.,]+(?:[eE][-+]?\d+|%)|\d*[.,][\d.,]*\d|(?i:true|false)"
    r"|\d{1,2}[-/:]\d{1,4}|\d{4}[-/]\d{1,2}|\d{1,4}[-/:]\d{1,2}[-/:]\d{1,2}|\d\d?[-/]\d\d?[-/][12]\d{3})$)"
)
_needs_apostrophe = re.compile(_NOT_TEXT, re.ASCII).match
_SWALLOWED_ROW = rf"(?is)[\r\n].*({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b"


@dataclass
class Sheet:
    """Trimmed cells under our column names. An absent cell is empty."""

    columns: dict[str, pa.ChunkedArray]
    # Names a row's place in the file. It may read the file again, so it is for errors only.
    where: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.columns["wav"])

    def require(
        self,
        is_fine: np.ndarray | pa.ChunkedArray,
        name: str,
        problem: str,
        cells: pa.ChunkedArray | None = None,
    ) -> None:
        """Stops at the first row that is not fine."""
        is_fine = np.asarray(is_fine)
        if not is_fine.all():
            row = int(is_fine.argmin())
            value = "" if cells is None else f' "{cells[row]}"'
            raise UserError(f"{self.where(row)}: {name}{value} {problem}.")


def column_names(header: Sequence[str]) -> list[str]:
    """Our name for each column that has one, and otherwise its own."""
    names = [name.strip() for name in header]
    keys = [re.sub(r"[\W_]+", "_", name.lower()).strip("_") for name in names]
    for ours, aliases in _ALIASES.items():
        best = next((alias for alias in aliases if alias in keys), None)
        names = [ours if key == best else name for name, key in zip(names, keys, strict=True)]
    return names


def not_utf8(path: Path) -> UserError:
    return UserError(f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").')


def read_csv(path: Path) -> Sheet:
    try:
        return _Csv(path).read()
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Strings stay text in a spreadsheet, and `read_csv` gives them back unchanged."""

    def guard(cell: str | float) -> str | float:
        return f"'{cell}" if isinstance(cell, str) and _needs_apostrophe(cell) else cell

    with (
        atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(guard, header))
        writer.writerows(map(guard, row) for row in rows)


class _Csv:
    """Arrow parses the rows. Python's slower reader finds the header, and the line of a fault."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, 0
        self._header_line, self._separator, self._names = self._find_header()
        for name in filter(None, self._names):
            if self._names.count(name) > 1:
                raise UserError(f"{self._at(self._header_line)}: two columns are named {name}.")

    def read(self) -> Sheet:
        chunks: list[list[pa.Array]] = [[] for _ in self._names]
        try:
            for batch in self._batches():
                for column, cells in zip(chunks, self._tidy(batch), strict=True):
                    column.append(cells)
        except pa.ArrowInvalid as error:
            if self._check_rows():
                raise UserError(f"{self._path} is not valid CSV ({error}).") from None
        columns = {
            name: pa.chunked_array(column, pa.large_string())
            for name, column in zip(self._names, chunks, strict=True)
            if name
        }
        return Sheet(columns, lambda row: self._at(next(islice(self._row_lines(), row, None))))

    def _at(self, line: int) -> str:
        return f"{self._path}, line {line}"

    def _find_header(self) -> tuple[int, str, list[str]]:
        """The line with the most known names, one of them the audio's, and its separator."""
        with self._path.open(encoding="utf-8-sig") as file:
            lines = [file.readline(2**16) for _ in range(LINES_ABOVE_HEADER)]
        candidates = []
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = column_names([cell.removeprefix("'") for cell in cells])
                if "wav" in names:
                    candidates.append((number, separator, names))
        if not candidates:
            raise UserError(
                f"{self._path} has no header with a column of audio files. Start it with a line "
                "such as ID,duration,wav; only wav is needed."
            )
        return max(candidates, key=lambda found: len(_ALIASES.keys() & found[2]))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        def on_odd_row(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.strip(f' \t"{self._separator}') else "skip"

        keys = [str(number) for number in range(len(self._names))]
        yield from pyarrow.csv.open_csv(
            self._path,
            pyarrow.csv.ReadOptions(
                column_names=keys, skip_rows=self._header_line, block_size=2**22
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=True, invalid_row_handler=on_odd_row
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )

    def _tidy(self, batch: pa.RecordBatch) -> list[pa.Array]:
        columns = []
        filled = np.zeros(batch.num_rows, bool)
        for cells in batch.columns:
            # Searching the raw bytes first spares a clean file every slower step.
            raw = cells.buffers()[2].to_pybytes()
            if (b"\n" in raw or b"\r" in raw) and _any(cells, _SWALLOWED_ROW + r"|[\r\n]$"):
                self._check_rows()
            if b'"' in raw:
                # Arrow takes quotes for text if a space follows the separator.
                cells = pc.replace_substring_regex(cells, r'^ +"([^"]*)"\s*$', r"\1")
            cells = pc.utf8_trim_whitespace(cells)
            if b"'" in raw:
                guarded = pc.match_substring_regex(cells, f"^'{_NOT_TEXT}")
                cells = pc.if_else(guarded, pc.utf8_slice_codeunits(cells, 1), cells)
            filled |= pc.binary_length(cells).to_numpy() > 0
            columns.append(cells)
        return columns if filled.all() else [cells.filter(filled) for cells in columns]

    def _check_rows(self) -> int:
        """Counts the rows, or raises at the first faulty one, whose line Arrow does not know."""
        self._rows = self._rows or sum(1 for _ in self._row_lines())
        return self._rows

    def _row_lines(self) -> Iterator[int]:
        """The line on which each row starts. Raises at a row that is not well formed."""
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            body = islice(file, self._header_line, None)
            reader = csv.reader(body, delimiter=self._separator, strict=True)
            line = self._header_line + 1
            try:
                for cells in reader:
                    if any(
                        re.search(_SWALLOWED_ROW, cell)
                        for cell in cells
                        if "\n" in cell or "\r" in cell
                    ):
                        raise csv.Error
                    if any(cell.strip() for cell in cells):
                        self._check_width(line, cells)
                        yield line
                    line = self._header_line + reader.line_num + 1
            except csv.Error:
                raise UserError(
                    f"{self._at(line)}: a quote is not closed. Close it, and write a quote "
                    'inside a quoted cell as "".'
                ) from None

    def _check_width(self, line: int, cells: list[str]) -> None:
        if len(cells) != len(self._names):
            remedy = "Add the missing cell, even if it is empty"
            if len(cells) > len(self._names):
                remedy = f"Put quotes directly around a cell that holds {self._separator!r}"
            raise UserError(
                f"{self._at(line)}: {len(cells)} cells, but the header has {len(self._names)}. "
                f"{remedy}."
            )


def _any(cells: pa.Array, pattern: str) -> bool:
    return pc.any(pc.match_substring_regex(cells, pattern)).as_py()
