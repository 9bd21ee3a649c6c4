"""SpeechBrain's JSON and NeMo's JSON lines, read as the columns that a CSV would have."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from bestrq_jax.data.sheets import Sheet, column_names, not_utf8
from bestrq_jax.errors import UserError

_ROWS_A_CHUNK = 50_000


class _Object(dict[str, Any]):
    """Keeps every pair, where a dict would let a repeated ID swallow a row."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = pairs if len(self) < len(pairs) else None


# Numbers stay as they were typed, as in a CSV.
_parse = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_Object
).decode


def read_json(path: Path) -> Sheet:
    tables = []
    try:
        rows = (_cells(f"{path}, {place}", entry) for place, entry in _entries(path))
        while chunk := list(islice(rows, _ROWS_A_CHUNK)):
            names = dict.fromkeys(name for row in chunk for name in row)
            cells = {name: [row.get(name) for row in chunk] for name in names}
            schema = pa.schema((name, pa.large_string()) for name in names)
            tables.append(pa.table(cells, schema))
    except UnicodeError:
        raise not_utf8(path) from None
    if not tables:
        raise UserError(f"{path} lists no utterances.")
    table = pa.concat_tables(tables, promote_options="default")
    columns = {name: table[name].fill_null("") for name in table.schema.names}
    return Sheet(columns, lambda row: f"{path}, {next(islice(_entries(path), row, None))[0]}")


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each utterance's object, and its place in the file."""
    with path.open(encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        # NeMo names its files of lines ".json" too.
        is_lines = path.suffix.lower() != ".json" or not first or _is_utterance(first)
        if is_lines and not first.startswith("["):
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"line {number}", _decode(path, line.rstrip(), number)
            return
        document = _decode(path, file.read(), 1)
    if isinstance(document, _Object):
        for key, entry in document.repeated or document.items():
            yield f'entry "{key}"', {**entry, "ID": key} if isinstance(entry, dict) else entry
    else:
        entries = document if isinstance(document, list) else [document]
        yield from ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))


def _is_utterance(line: str) -> bool:
    try:
        entry = _parse(line)
    except json.JSONDecodeError:
        return False
    return isinstance(entry, dict) and any(not isinstance(value, dict) for value in entry.values())


def _decode(path: Path, text: str, first_line: int) -> Any:
    try:
        return _parse(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None


@cache
def _names(keys: tuple[str, ...]) -> list[str]:
    return column_names(keys)


def _cells(where: str, entry: Any) -> dict[str, str]:
    if not isinstance(entry, dict) or "wav" not in (names := _names(tuple(entry))):
        raise UserError(f'{where}: expected an object with "wav" or "audio_filepath".')
    row = dict(zip(names, entry.values(), strict=True))
    if isinstance(row["wav"], dict):
        segment = row["wav"]
        row |= {
            "wav": segment.get("file"),
            "start": segment.get("start"),
            "stop": segment.get("stop"),
        }
    if not isinstance(row["wav"], str):
        raise UserError(f'{where}: the audio must be one path, or {{"file", "start", "stop"}}.')
    return {
        name: value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in row.items()
        if value is not None
    }
