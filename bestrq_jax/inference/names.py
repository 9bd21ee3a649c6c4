"""What each clip's output is called: a relative path that no other has, and that stays inside."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.data.origin import Origin

# File systems allow 255, and a number and a suffix may follow.
_LONGEST_BYTES = 240
_OUTPUT_SUFFIXES = (".npy", ".txt", ".json", ".srt", ".wav")


class Named(NamedTuple):
    origin: Origin
    utterance: Utterance


def output_names(clips: Sequence[Named], warn_renamed: bool = True) -> list[str]:
    """A file's stem, its path below a folder, or its ID in a manifest; longer where these clash."""
    plain = names = [_safe(_below_source(clip)) for clip in clips]
    sources = {(_key(name), clip.origin.location) for name, clip in zip(names, clips, strict=True)}
    if len(sources) > len({key for key, _ in sources}):
        names = _from_common_folder(names, [_base(clip.origin) for clip in clips])
    uses = Counter(map(_key, names))
    names = _numbered(
        [
            _safe(name + _extension(clip)) if uses[_key(name)] > 1 else name
            for name, clip in zip(names, clips, strict=True)
        ]
    )
    changed = [row for row, name in enumerate(names) if name != plain[row]]
    if changed and warn_renamed:
        example = f"{clips[changed[-1]].utterance.path} is {names[changed[-1]]}"
        warn(f"inputs share a name, so {len(changed):,} outputs have longer ones: {example}")
    return names


def _below_source(clip: Named) -> str:
    if clip.origin.kind == "manifest":
        return clip.utterance.id
    return str(clip.utterance.path.relative_to(_base(clip.origin)).with_suffix(""))


def _base(origin: Origin) -> Path:
    """The folder that a source's names count from. A manifest stands for one of its own name."""
    if origin.kind == "manifest":
        return origin.location.with_suffix("")
    return origin.location if origin.kind == "folder" else origin.location.parent


def _extension(clip: Named) -> str:
    return "" if clip.origin.kind == "manifest" else clip.utterance.path.suffix


def _from_common_folder(names: Sequence[str], bases: Sequence[Path]) -> list[str]:
    common = os.path.commonpath(list(set(bases)))
    return [
        _safe(str(base.relative_to(common) / name)) for name, base in zip(names, bases, strict=True)
    ]


def _numbered(names: Sequence[str]) -> list[str]:
    """The first of each name keeps it; the others get the next free number, as `name~2`."""
    taken, last, result = set(map(_key, names)), Counter[str](), []
    for name in names:
        key = _key(name)
        last[key] += 1
        if last[key] > 1:
            while _key(f"{name}~{last[key]}") in taken:
                last[key] += 1
            name = f"{name}~{last[key]}"
        result.append(name)
    return result


def _safe(name: str) -> str:
    """A manifest's ID is any text: an absolute path, `../x`, or more than a name can hold."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    parts = [re.sub(r"[\x00-\x1f]|^\.\.$", "_", _shortened(part)) for part in parts] or ["_"]
    # A folder must not take the place of another clip's file.
    folders = [part + "_" * part.lower().endswith(_OUTPUT_SUFFIXES) for part in parts[:-1]]
    return "/".join([*folders, parts[-1]])


def _shortened(part: str) -> str:
    encoded = os.fsencode(part)
    if len(encoded) <= _LONGEST_BYTES:
        return part
    return encoded[:_LONGEST_BYTES].decode(errors="ignore")


def _key(name: str) -> str:
    # Some file systems tell apart neither case nor the forms of an accent.
    return unicodedata.normalize("NFD", name).casefold()
