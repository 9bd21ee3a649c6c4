"""What the columns of a manifest mean, whichever form it was saved in."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bestrq_jax.audio.reading import (
    MOST_SAMPLES,
    SAMPLE_RATE,
    SEGMENT_SLACK,
    BadAudio,
    model_samples,
    probe,
)
from bestrq_jax.data.corpus import LeftOut, Listing, spread
from bestrq_jax.data.folders import default_ids
from bestrq_jax.data.measuring import measure
from bestrq_jax.data.origin import Origin
from bestrq_jax.data.sheets import Sheet, read_csv
from bestrq_jax.data.sheets_json import read_json
from bestrq_jax.errors import UserError

_NUMBER = r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_VARIABLE = re.compile(r"^(?:\$(\w+)|\$?\{(\w+)\})[/\\]")


def list_manifest(origin: Origin, cache: Path | None, verify: bool) -> Listing:
    """Opens only the files whose length the manifest leaves open, or with `verify` all."""
    path = origin.location
    sheet = read_json(path) if "json" in path.suffix.lower() else read_csv(path)
    if not len(sheet):
        raise UserError(f"{path} lists no utterances.")
    sheet.require(pc.not_equal(sheet.columns["wav"], ""), "wav", "is empty. Name an audio file")
    has_nul = pc.match_substring_regex(sheet.columns["wav"], r"\x00")
    sheet.require(pc.invert(has_nul), "wav", "holds a NUL character")
    _check_files_are_there(origin, sheet)
    spans = _Spans(sheet)
    _check_durations(origin, sheet, spans)
    text = sheet.columns
    text["ID"] = _ids(text.get("ID"), text["wav"])
    text = {"ID": text.pop("ID"), "wav": text.pop("wav"), **text}
    sheet.columns = {}
    listing = Listing(origin, text, spans.samples, spans.start, spans.to_end, [], {})
    spans.unsure |= verify
    if spans.unsure.any():
        _measure_rows(listing, spans, cache)
    return listing


class _Spans:
    """The part of its file that each row means. Takes those columns out of the sheet."""

    def __init__(self, sheet: Sheet) -> None:
        rows, names = len(sheet), set(sheet.columns)
        is_rounded = "duration" in names and not _has_fractions(sheet.columns["duration"])
        seconds = _numbers(sheet, "duration")
        # How far a duration may be from the file's and still mean all of it.
        self.slack = SAMPLE_RATE if is_rounded else SAMPLE_RATE * 2 // 5
        self.start = np.zeros(rows, np.uint32)
        self.to_end = np.ones(rows, bool)
        # SpeechBrain's `start` and `stop`, which count frames at the file's own rate.
        self.frames: tuple[np.ndarray, np.ndarray] | None = None
        if "stop" in names or ("start" in names and not names & {"end", "offset"}):
            self.frames = _frames(sheet)
        if names & {"offset", "end"}:
            seconds = self._segments_in_seconds(sheet, seconds)
        self.samples = _to_samples(seconds)
        self.unsure = self.samples == 0
        if is_rounded:
            self.unsure |= self.to_end
        if self.frames:
            self.unsure |= (self.frames[0] > 0) | (self.frames[1] > 0)

    def is_whole_file(self, rows: int | np.ndarray) -> np.ndarray:
        whole = self.to_end[rows] & (self.start[rows] == 0)
        return whole & (self.frames[0][rows] + self.frames[1][rows] == 0) if self.frames else whole

    def _segments_in_seconds(self, sheet: Sheet, seconds: np.ndarray) -> np.ndarray:
        offset = _numbers(sheet, "offset" if "offset" in sheet.columns else "start")
        cells, end = sheet.columns.get("end"), _numbers(sheet, "end")
        if cells is not None:
            sheet.require(~(end <= np.nan_to_num(offset)), "end", "is not after the start", cells)
        seconds = np.where(np.isnan(end), seconds, end - np.nan_to_num(offset))
        self.start = _to_samples(offset).astype(np.uint32)
        self.to_end = (np.isnan(offset) & np.isnan(end)) | ~(seconds > 0)
        return seconds


def _has_fractions(cells: pa.ChunkedArray) -> bool:
    return any(pc.any(pc.match_substring_regex(chunk, "[.,]")).as_py() for chunk in cells.chunks)


def _to_samples(seconds: np.ndarray) -> np.ndarray:
    return np.rint(np.nan_to_num(seconds) * SAMPLE_RATE).astype(np.int64)


def _numbers(sheet: Sheet, name: str, unit: str = "seconds") -> np.ndarray:
    """Takes a column out of the sheet. Empty cells, or no such column, give NaN."""
    if name not in sheet.columns:
        return np.full(len(sheet), np.nan)
    cells = sheet.columns.pop(name)
    plain = pc.replace_substring(cells, ",", ".")
    empty = pc.equal(plain, "")
    is_number = pc.or_(empty, pc.match_substring_regex(plain, _NUMBER))
    example = "12.5" if unit == "seconds" else "16000"
    sheet.require(is_number, name, f"is not a number of {unit}, such as {example}", cells)
    values = pc.cast(pc.if_else(empty, None, plain), pa.float64()).to_numpy()
    if unit == "seconds":
        most = MOST_SAMPLES / SAMPLE_RATE
        sheet.require(~(values > most), name, "is over 74 hours. Give it in seconds", cells)
    else:
        is_whole = pc.match_substring_regex(plain, r"^\d{0,12}(\.00?)?$")
        remedy = "is not a whole number of samples. For seconds, name the columns start and end"
        sheet.require(is_whole, name, remedy, cells)
    return values


def _frames(sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
    cells = sheet.columns.get("stop")
    start, stop = (np.nan_to_num(_numbers(sheet, name, "samples")) for name in ("start", "stop"))
    # As in SpeechBrain, a stop that is missing or equal to the start means the end of the file.
    stop[stop == start] = 0
    if cells is not None:
        sheet.require((stop == 0) | (stop > start), "stop", "is before the start", cells)
        if stop.any() and np.median((stop - start)[stop > 0]) < SAMPLE_RATE // 100:
            remedy = "counts samples, too few here. For seconds, name the columns start and end"
            sheet.require(stop == 0, "stop", remedy, cells)
    return start.astype(np.int64), stop.astype(np.int64)


def _ids(given: pa.ChunkedArray | None, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    if given is not None and not pc.any(pc.equal(given, "")).as_py():
        return given
    made = pa.chunked_array([default_ids(paths.combine_chunks())])
    return made if given is None else pc.if_else(pc.equal(given, ""), made, given)


def _check_files_are_there(origin: Origin, sheet: Sheet) -> None:
    """A wrong root gives one error here, rather than one for every row later."""
    listed = {row: sheet.columns["wav"][row].as_py() for row in spread(len(sheet))}
    if any(origin.resolve(name).is_file() for name in listed.values()):
        return
    remedy = "Relative paths start at the manifest's folder, and data.root sets $data_root"
    variable = _VARIABLE.match(listed[0])
    if variable and "data_root" not in variable.groups():
        remedy = "The only variable that is filled in is $data_root"
    raise UserError(
        f"{sheet.where(0)}: {origin.resolve(listed[0])} does not exist"
        f"{', nor do the others that were tried' * (len(listed) > 1)}. {remedy}."
    )


def _check_durations(origin: Origin, sheet: Sheet, spans: _Spans) -> None:
    """Durations in another unit, or of parts of files, give one error here too."""
    tried, wrong = 0, []
    for row in spread(len(sheet)):
        if spans.is_whole_file(row) and spans.samples[row]:
            path = origin.resolve(sheet.columns["wav"][row].as_py())
            with suppress(BadAudio):
                length = model_samples(*probe(path)[:2])
                tried += 1
                if abs(length - spans.samples[row]) > spans.slack:
                    wrong.append((row, path, length))
    if len(wrong) > tried / 2:
        row, path, length = wrong[0]
        raise UserError(
            f"{sheet.where(row)}: {path} {_disagreement(spans.samples[row], length)}. Give "
            "durations in seconds, or none to have them measured; for a part of a file, add offset."
        )


def _disagreement(listed: int, length: int) -> str:
    return f"is listed as lasting {listed / SAMPLE_RATE:.2f} s, not {length / SAMPLE_RATE:.2f} s"


def _measure_rows(listing: Listing, spans: _Spans, cache: Path | None) -> None:
    """Completes the unsure rows from their files, and leaves out those that cannot be right."""
    origin, rows = listing.origin, np.flatnonzero(spans.unsure)
    files = listing.text["wav"].filter(spans.unsure).combine_chunks().dictionary_encode()
    found = measure(
        files.dictionary, lambda name: str(origin.resolve(name)), cache, origin.describe()
    )
    file = files.indices.to_numpy()
    length, rate = found.samples[file], np.maximum(found.rate[file], 1)
    start, to_end = listing.start[rows].astype(np.int64), listing.to_end[rows]
    stop = np.where(to_end, length, start + listing.samples[rows])
    past_the_end = stop > length + SEGMENT_SLACK
    if spans.frames:
        first, last = (frames[rows] for frames in spans.frames)
        start = np.where(first > 0, model_samples(first, rate), start)
        stop = np.where(last > 0, model_samples(last, rate), stop)
        to_end &= last == 0
        past_the_end |= last > found.frames[file]
    listed = listing.samples[rows]
    disagrees = spans.is_whole_file(rows) & (listed > 0) & (abs(listed - length) > spans.slack)
    bad = (length == 0) | past_the_end | disagrees | (np.minimum(stop, length) <= start)
    for at in np.flatnonzero(bad):
        reason = (
            f"segment {listing.text['ID'][rows[at]]} runs from {start[at] / SAMPLE_RATE:.3f} to "
            f"{stop[at] / SAMPLE_RATE:.3f} s, but the file ends at {length[at] / SAMPLE_RATE:.3f} s"
        )
        reason = _disagreement(listed[at], length[at]) if disagrees[at] else reason
        reason = found.reasons.get(file[at], reason)
        listing.left_out.append(LeftOut(origin.resolve(files[at].as_py()), reason))
    listing.start[rows], listing.to_end[rows] = start, to_end
    listing.samples[rows] = np.minimum(stop, length) - start
    listing.formats = found.formats()
    if bad.any():
        keep = np.ones(len(listing.samples), bool)
        keep[rows[bad]] = False
        listing.keep(keep)
