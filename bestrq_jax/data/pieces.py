"""One long recording as pieces of speech, with the pauses removed."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from bestrq_jax.audio.reading import (
    DURATION_SLACK,
    SAMPLE_RATE,
    BadAudio,
    model_samples,
    probe,
    read_blocks,
)
from bestrq_jax.audio.voice_activity import Span, voiced_spans
from bestrq_jax.audio.writing import write_flac
from bestrq_jax.data.files import atomic

# Decoding and resampling overshoot full scale a little. Beyond this, clipping would ruin a piece.
_HIGHEST_PEAK = 2


@dataclass(frozen=True)
class Annotation:
    """What Libri-Light's JSON file says about the recording beside it."""

    spans: list[Span]
    # `<speaker>/<book id>`, if it gives both.
    folder: str | None


def read_annotation(recording: Path) -> Annotation | None:
    """None if there is no JSON file, or it is about something other than voice activity."""
    path = recording.with_suffix(".json")
    try:
        about = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise BadAudio(recording, f"{path.name} cannot be read ({error})") from None
    if not isinstance(about, dict) or "voice_activity" not in about:
        return None
    try:
        return Annotation(_spans(about["voice_activity"]), _folder(about))
    except (TypeError, ValueError):
        raise BadAudio(
            recording, f"voice_activity in {path.name} is not a list of [start, end] in seconds"
        ) from None


def _spans(pairs: Any) -> list[Span]:
    spans, reached = [], 0
    for begin, end in sorted((float(begin), float(end)) for begin, end in pairs):
        if not 0 <= begin <= end < math.inf:
            raise ValueError
        start, stop = max(round(begin * SAMPLE_RATE), reached), round(end * SAMPLE_RATE)
        if stop > start:
            spans.append((start, stop))
            reached = stop
    return spans


def _folder(about: dict[str, Any]) -> str | None:
    book = about.get("book_meta")
    parts = [about.get("speaker"), book.get("id") if isinstance(book, dict) else None]
    # Anything but a plain name could lead out of the output folder.
    if all(part is not None and re.fullmatch(r"\w[\w .-]*", str(part)) for part in parts):
        return "/".join(map(str, parts))
    return None


def piece_path(prefix: Path, number: int) -> Path:
    return prefix.with_name(f"{prefix.name}_{number:04}.flac")


def remove_pieces(prefix: Path, known: int = 0) -> None:
    """Removes `known` pieces, some of which may be gone, and all that follow without a gap."""
    while piece_path(prefix, known).exists():
        known += 1
    # Last first, so that an interruption leaves no gap.
    for number in reversed(range(known)):
        piece_path(prefix, number).unlink(missing_ok=True)


def write_pieces(
    recording: Path, annotation: Annotation | None, prefix: Path, target: int, channel: int | None
) -> tuple[int, int, int]:
    """Writes all the pieces or none. Returns their number, their samples and the recording's."""
    length = model_samples(*probe(recording)[:2])
    if annotation:
        spans = _within(recording, annotation.spans, length)
    else:
        spans = voiced_spans(read_blocks(recording, channel=channel), target)
    if not spans:
        raise BadAudio(recording, "holds no voice activity")
    numbers = _piece_numbers(spans, target)
    try:
        parts = _voiced_blocks(recording, spans, channel)
        for number, blocks in groupby(parts, key=lambda part: numbers[part[0]]):
            with atomic(piece_path(prefix, number)) as partial:
                write_flac(partial, (block for _, block in blocks))
    except BadAudio:
        remove_pieces(prefix)
        raise
    return numbers[-1] + 1, sum(stop - start for start, stop in spans), length


def _within(recording: Path, spans: list[Span], length: int) -> list[Span]:
    # A detector works in frames, the last of which may reach just past the end.
    if spans and spans[-1][1] > length + DURATION_SLACK:
        raise BadAudio(
            recording,
            f"its voice_activity runs to {spans[-1][1] / SAMPLE_RATE:.2f} s, but it ends at "
            f"{length / SAMPLE_RATE:.2f} s",
        )
    return [(start, min(stop, length)) for start, stop in spans if start < length]


def _piece_numbers(spans: Sequence[Span], target: int) -> list[int]:
    """A new piece starts where the next span would take this one past the target."""
    numbers, number, filled = [], 0, 0
    for start, stop in spans:
        if filled and filled + stop - start > target:
            number, filled = number + 1, 0
        filled += stop - start
        numbers.append(number)
    return numbers


def _voiced_blocks(
    recording: Path, spans: Sequence[Span], channel: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Parts of the spans in one pass over the file, each with its span's index."""
    index = position = 0
    for block in read_blocks(recording, channel=channel, samples=spans[-1][1]):
        if np.abs(block).max() > _HIGHEST_PEAK:
            raise BadAudio(recording, "is far above full scale; scale it to within ±1")
        end = position + len(block)
        while index < len(spans) and spans[index][0] < end:
            start, stop = spans[index]
            yield index, block[max(start - position, 0) : stop - position]
            if stop > end:
                break
            index += 1
        position = end
