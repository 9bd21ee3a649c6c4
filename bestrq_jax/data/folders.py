"""The audio files under a folder, with the labels that LibriSpeech's layout implies."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bestrq_jax.audio.reading import AUDIO_SUFFIXES, model_samples, probe
from bestrq_jax.console import progress
from bestrq_jax.data.corpus import LeftOut, Listing
from bestrq_jax.data.measuring import measure
from bestrq_jax.data.origin import Origin
from bestrq_jax.data.sheets import not_utf8
from bestrq_jax.errors import UserError

TEXT = pa.large_string()
_LIBRISPEECH_ID = r"^\d+-\d+-\d+$"
_NAMES_A_CHUNK = 100_000


def list_folder(origin: Origin, splits: Sequence[str], cache: Path | None) -> Listing:
    folder = origin.location
    names, left_out = find_audio(folder, splits)
    prefix = f"{folder}/"
    found = measure(names, prefix.__add__, cache, f"{folder}:{','.join(splits)}")
    left_out += [LeftOut(folder / names[row].as_py(), why) for row, why in found.reasons.items()]
    good = found.frames > 0
    names = names.filter(good)
    text = {"ID": default_ids(names), "wav": names, **_librispeech_labels(folder, names)}
    return Listing(
        origin,
        {name: pa.chunked_array([column]) for name, column in text.items()},
        found.samples[good],
        start=np.zeros(len(names), np.uint32),
        to_end=np.ones(len(names), bool),
        left_out=left_out,
        formats=found.formats(),
    )


def list_file(origin: Origin) -> Listing:
    path = origin.location
    header = probe(path)
    name = os.fsencode(path.stem).decode(errors="replace")
    return Listing(
        origin,
        {column: pa.chunked_array([[name]], TEXT) for column in ("ID", "wav")},
        np.array([model_samples(header.frames, header.rate)]),
        start=np.zeros(1, np.uint32),
        to_end=np.ones(1, bool),
        left_out=[],
        formats={(header.rate, header.channels): 1},
    )


def find_audio(folder: Path, splits: Sequence[str] = ()) -> tuple[pa.Array, list[LeftOut]]:
    """Relative paths of the audio files in a stable order, and what could not be listed."""
    _check_splits(folder, splits)
    left_out: list[LeftOut] = []
    seen: set[tuple[int, int]] = set()
    chunks, names = [], []
    with progress("listing files", None) as advance:
        for top in [f"{Path(split)}/" for split in sorted(splits)] or [""]:
            for batch in _walk(folder, top, seen, left_out):
                advance(len(batch))
                names += batch
                if len(names) >= _NAMES_A_CHUNK:
                    chunks.append(pa.array(names, TEXT))
                    names = []
    found = pa.concat_arrays([*chunks, pa.array(names, TEXT)])
    if not len(found) and not left_out:
        raise UserError(
            f"{folder} holds no audio files (.wav, .flac, .mp3, .ogg, .m4a and the like). "
            "Give a folder of audio, or a manifest."
        )
    return found, left_out


def default_ids(paths: pa.Array) -> pa.Array:
    """Each file's stem, or its whole path where files share a stem."""
    stems = _stems(paths)
    codes = stems.dictionary_encode().indices.to_numpy()
    return pc.if_else(np.bincount(codes)[codes] > 1, paths, stems)


def _stems(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, r"^.*[/\\]|\.[^./\\]*$", "")


def _check_splits(folder: Path, splits: Sequence[str]) -> None:
    for split in splits:
        if not (folder / split).is_dir():
            there = sorted(sub.name for sub in folder.glob("[!.]*") if sub.is_dir())
            holds = f"only {', '.join(there[:8])}" if there else "no subfolders"
            raise UserError(
                f'data.splits names "{split}", but {folder} holds {holds}'
                f"{' and more' * (len(there) > 8)}. Cut that split with `bestrq cut`, or drop it."
            )


def _walk(
    folder: Path, below: str, seen: set[tuple[int, int]], left_out: list[LeftOut]
) -> Iterator[list[str]]:
    """Follows links, but enters no folder twice. Hidden files, as macOS's `._*`, are not audio."""
    here = f"{folder}/{below}"
    try:
        status = os.stat(here)  # noqa: PTH116 (a Path costs more than the call)
        if (status.st_dev, status.st_ino) in seen:
            return
        seen.add((status.st_dev, status.st_ino))
        with os.scandir(here) as entries:
            visible = [entry for entry in entries if entry.name[0] != "."]
    except OSError as error:
        left_out.append(LeftOut(Path(here), f"cannot be listed: {error.strerror}"))
        return
    files: list[str] = []
    folders: list[str] = []
    for entry in visible:
        is_folder = _is_folder(entry)
        if not is_folder and not entry.name.lower().endswith(AUDIO_SUFFIXES):
            continue
        if not entry.name.isprintable() and re.search("[\r\n\udc80-\udcff]", entry.name):
            reason = "has a name that is not one line of UTF-8; rename it"
            left_out.append(LeftOut(Path(entry.path), reason))
        else:
            (folders if is_folder else files).append(below + entry.name)
    yield sorted(files)
    for name in sorted(folders):
        yield from _walk(folder, f"{name}/", seen, left_out)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads to itself.
        return False


def _librispeech_labels(folder: Path, names: pa.Array) -> dict[str, pa.Array]:
    """`19-198-0001.flac` is by speaker 19 if it lies in `198`, or beside `19-198.trans.txt`."""
    stems = _stems(names)
    rows = np.flatnonzero(pc.match_substring_regex(stems, _LIBRISPEECH_ID))
    speakers: list[str | None] = [None] * len(names)
    words: list[str | None] = [None] * len(names)

    @lru_cache(maxsize=16)
    def transcripts(below: str, chapter: str) -> dict[str, str] | None:
        path = folder / below / f"{chapter}.trans.txt"
        if not path.is_file():
            return {} if path.parent.name == chapter.partition("-")[2] else None
        try:
            lines = path.read_text("utf-8-sig").split("\n")
        except UnicodeDecodeError:
            raise not_utf8(path) from None
        return {parts[0]: " ".join(parts[1:]) for line in lines if (parts := line.split())}

    for row, name, stem in zip(
        rows, names.take(rows).to_pylist(), stems.take(rows).to_pylist(), strict=True
    ):
        known = transcripts(name.rpartition("/")[0], stem.rpartition("-")[0])
        if known is not None:
            speakers[row], words[row] = stem.partition("-")[0], known.get(stem)
    labels = {"spk_id": speakers, "wrd": words}
    return {name: pa.array(cells, TEXT) for name, cells in labels.items() if any(cells)}
