"""Cutting a folder of long recordings, in parallel and so that it can be taken up again."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

import filelock

from bestrq_jax.audio.reading import AUDIO_SUFFIXES, SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress, warn
from bestrq_jax.data.corpus import LeftOut
from bestrq_jax.data.files import remove_partials
from bestrq_jax.data.folders import find_audio
from bestrq_jax.data.origin import sampled_content
from bestrq_jax.data.parallel import map_in_order, usable_cores
from bestrq_jax.data.pieces import (
    Annotation,
    piece_path,
    read_annotation,
    remove_pieces,
    write_pieces,
)
from bestrq_jax.errors import UserError


@dataclass
class CutReport:
    recordings: int = 0
    # Of those, the ones that an earlier call had finished, and the ones cut by their energy.
    already_done: int = 0
    detected: int = 0
    pieces: int = 0
    seconds_read: float = 0
    seconds_kept: float = 0
    left_out: list[LeftOut] = field(default_factory=list)


@dataclass(frozen=True)
class _Record:
    """A recording's claim to the names `<prefix>_0000.flac` and on."""

    recording: str
    content: str
    settings: str
    prefix: str
    # 0 until all are written.
    pieces: int = 0
    kept: int = 0
    length: int = 0


def _is_same_recording(old: _Record, new: _Record) -> bool:
    has_moved = old.content == new.content and not Path(old.recording).exists()
    return old.recording == new.recording or has_moved


class _Ledger:
    """The records of an output folder: one line each, of which a prefix's last counts."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._path = out / ".cut.jsonl"
        self.records: dict[str, _Record] = {}
        self._path.touch()
        for line in self._path.read_text().splitlines():
            # A crash may have cut a line short.
            with suppress(ValueError):
                record = _Record(**json.loads(line))
                self.records[record.prefix] = record

    def add(self, record: _Record) -> None:
        self.records[record.prefix] = record
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(asdict(record)))

    def claim(self, wanted: _Record) -> _Record:
        """A finished record of this recording, or a new one under a prefix that is its own."""
        for number in count(1):
            prefix = wanted.prefix + (f"-{number}" if number > 1 else "")
            old = self.records.get(prefix)
            if old is None and not self._has_piece(prefix, 0):
                break
            if old and _is_same_recording(old, wanted):
                if old.content == wanted.content and self._is_finished(old):
                    return old
                remove_pieces(self._out / prefix, old.pieces)
                break
        self.add(replace(wanted, prefix=prefix))
        return self.records[prefix]

    def _is_finished(self, record: _Record) -> bool:
        numbers = range(record.pieces)
        return bool(numbers) and all(self._has_piece(record.prefix, n) for n in numbers)

    def _has_piece(self, prefix: str, number: int) -> bool:
        return piece_path(self._out / prefix, number).exists()


def cut(
    source: Path,
    out: Path,
    *,
    target_seconds: float = 20,
    channel: int | None = None,
    workers: int | None = None,
) -> CutReport:
    """Cuts each recording under `source` by the JSON file beside it, or else by its energy."""
    if not 1 <= target_seconds <= 3600:
        raise UserError(f"--target-seconds is {target_seconds:g}. Give 1 to 3600 seconds.")
    if workers is not None and workers < 1:
        raise UserError(f"--workers is {workers}. Give 1 or more.")
    out = out.resolve()
    folder, names, left_out = _recordings(source, out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(out / ".cut.lock", blocking=False):
            cutter = _Cutter(folder, out, target_seconds, channel)
            report = cutter.run(names, workers or usable_cores())
    except filelock.Timeout:
        raise UserError(f"Another `bestrq cut` is writing to {out}. Wait for it.") from None
    report.left_out += left_out
    if not report.recordings:
        raise UserError(f"None of the audio in {source} can be cut; the warnings say why.")
    return report


def _recordings(source: Path, out: Path) -> tuple[Path, list[str], list[LeftOut]]:
    if source.is_file() and source.suffix.lower() in AUDIO_SUFFIXES:
        return source.parent.resolve(), [source.name], []
    if not source.is_dir():
        raise UserError(f"{source} is not a folder or an audio file.")
    folder = source.resolve()
    if folder == out:
        raise UserError(f"--out is {source} itself, where pieces would mix with recordings.")
    found, left_out = find_audio(folder)
    for path, reason in left_out:
        warn(f"left out {path}: {reason}")
    names = found.to_pylist()
    if out.is_relative_to(folder):
        names = [name for name in names if not (folder / name).is_relative_to(out)]
    return folder, names, left_out


@dataclass(frozen=True)
class _Job:
    record: _Record
    annotation: Annotation | None
    was_done: bool


class _Cutter:
    def __init__(self, folder: Path, out: Path, target_seconds: float, channel: int | None) -> None:
        self._folder, self._out, self._channel = folder, out, channel
        self._target = round(target_seconds * SAMPLE_RATE)
        self._settings = f"--target-seconds {target_seconds:g}"
        self._settings += "" if channel is None else f" --channel {channel}"
        self._ledger = _Ledger(out)
        for record in self._ledger.records.values():
            if record.pieces and record.settings != self._settings:
                raise UserError(
                    f"{out} was cut with {record.settings}, not {self._settings}. "
                    "Use the same, or another --out."
                )
            if not record.pieces:
                remove_partials((out / record.prefix).parent)

    def run(self, names: list[str], workers: int) -> CutReport:
        report = CutReport()
        with progress("cutting", len(names)) as advance:
            for job in map_in_order(self._work, self._jobs(names), workers):
                advance()
                if isinstance(job, BadAudio):
                    warn(f"left out {job}")
                    report.left_out.append(LeftOut(job.path, job.reason))
                    continue
                result = job.record
                if not job.was_done:
                    self._ledger.add(result)
                report.recordings += 1
                report.already_done += job.was_done
                report.detected += job.annotation is None
                report.pieces += result.pieces
                report.seconds_read += result.length / SAMPLE_RATE
                report.seconds_kept += result.kept / SAMPLE_RATE
        return report

    def _jobs(self, names: list[str]) -> Iterator[_Job | BadAudio]:
        """Runs in one thread and in order, so that names are given out the same way each time."""
        for name in names:
            path = self._folder / name
            try:
                annotation = read_annotation(path)
            except BadAudio as error:
                yield error
                continue
            folder = Path((annotation and annotation.folder) or Path(name).parent)
            spans = annotation and zlib.crc32(repr(annotation.spans).encode())
            content = f"{sampled_content(path)} {spans}"
            wanted = _Record(str(path), content, self._settings, str(folder / path.stem))
            record = self._ledger.claim(wanted)
            yield _Job(record, annotation, was_done=record.pieces > 0)

    def _work(self, job: _Job | BadAudio) -> _Job | BadAudio:
        if isinstance(job, BadAudio) or job.was_done:
            return job
        recording, prefix = Path(job.record.recording), self._out / job.record.prefix
        try:
            pieces, kept, length = write_pieces(
                recording, job.annotation, prefix, self._target, self._channel
            )
        except BadAudio as error:
            return error
        return replace(job, record=replace(job.record, pieces=pieces, kept=kept, length=length))
