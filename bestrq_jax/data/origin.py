"""Where a corpus's files are, and how to recognise the corpus after it has moved."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from bestrq_jax.errors import UserError

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_DATA_ROOT = re.compile(r"\$data_root\b|\$?\{data_root\}")
_SAMPLED_BYTES = 2**16


@dataclass(frozen=True)
class Origin:
    """One source of utterances."""

    kind: Literal["folder", "manifest", "file"]
    location: Path
    # What `$data_root` means.
    root: Path | None = None
    # A manifest's SHA-256, and its size and times, which spare hashing it again.
    digest: str = ""
    stamp: tuple[int, ...] = ()

    def resolve(self, listed: str) -> Path:
        if self.kind == "file":
            return self.location
        if self.kind == "folder":
            return self.location / listed
        folder = self.location.parent
        path = folder / Path(_DATA_ROOT.sub(lambda _: str(self.root or folder), listed))
        if listed.startswith("~/"):
            return Path(listed).expanduser()
        if "\\" in listed and not path.exists():
            return self.resolve(listed.replace("\\", "/"))
        return path

    def describe(self) -> str:
        return f"{self.location} with data.root={self.root}" if self.root else str(self.location)

    def record(self, sample: list[str]) -> dict[str, Any]:
        """What `recognise` needs, given a sample of the listed files."""
        contents = {listed: sampled_content(self.resolve(listed)) for listed in sample}
        return {
            "kind": self.kind,
            "location": str(self.location),
            "root": self.root and str(self.root),
            "digest": self.digest,
            "stamp": self.stamp,
            "sample": {listed: content for listed, content in contents.items() if content},
        }


def split_sources(sources: str) -> list[Path]:
    """Splits at commas, except those inside a path that exists."""
    parts, paths = sources.split(","), []
    while parts:
        spans = (n for n in range(len(parts), 0, -1) if _exists(",".join(parts[:n])))
        count = next(spans, 1)
        name, parts = ",".join(parts[:count]), parts[count:]
        name = name if _exists(name) else name.strip()
        if not name:
            raise UserError(f'"{sources}" holds an empty name. Is a shell variable unset?')
        paths.append(Path(name).expanduser())
    return paths


def locate(path: Path, root: str | None) -> Origin:
    """The origin that `path` names."""
    if path.is_dir():
        return Origin("folder", path.resolve())
    # A linked file keeps its own name and folder, which its relative paths start from.
    location = path.parent.resolve() / path.name
    if path.suffix.lower() not in MANIFEST_SUFFIXES:
        return Origin("file", location)
    data_root = Path(root).expanduser().resolve() if root else None
    return Origin("manifest", location, data_root, file_digest(location), _stamp(location))


def recognise(records: list[dict[str, Any]], sources: str, root: str | None) -> list[Origin]:
    """The recorded origins at the places that `sources` names now, if they are the same corpora."""
    saved = [
        Origin(
            record["kind"],
            Path(record["location"]),
            record["root"] and Path(record["root"]),
            record["digest"],
            tuple(record["stamp"]),
        )
        for record in records
    ]
    paths = split_sources(sources)
    if len(paths) != len(saved):
        raise _refusal(",".join(old.describe() for old in saved), sources, "another list")
    origins = []
    for old, path, record in zip(saved, paths, records, strict=True):
        new = _relocated(old, path, root)
        if difference := _difference(old, new, record["sample"]):
            raise _refusal(old.describe(), new.describe(), difference)
        origins.append(new)
    return origins


def _relocated(old: Origin, path: Path, root: str | None) -> Origin:
    if old.kind == "folder":
        return replace(old, location=path.resolve())
    data_root = Path(root).expanduser().resolve() if root and old.kind == "manifest" else None
    return replace(old, location=path.parent.resolve() / path.name, root=data_root)


def _difference(old: Origin, new: Origin, sample: dict[str, str]) -> str | None:
    if new != old and not new.location.exists():
        return "it does not exist"
    if new != old and new.location.is_dir() != (old.kind == "folder"):
        return f"it is not a {old.kind}"
    may_differ = old.kind == "manifest" and new.location.is_file()
    if may_differ and _stamp(new.location) != old.stamp and file_digest(new.location) != old.digest:
        return "the manifest's content has changed"
    if new == old:
        return None
    for listed, content in sample.items():
        if sampled_content(new.resolve(listed)) != content:
            return f"{new.resolve(listed)} is missing or differs"
    return None


def _refusal(old: str, new: str, difference: str) -> UserError:
    return UserError(
        f"This run's utterances were listed from {old}, but the data is now {new} ({difference}). "
        "Give the same data, or use a new workdir."
    )


def _exists(name: str) -> bool:
    # Unlike Path's, these functions accept an empty or overlong name.
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_content(path: Path) -> str | None:
    """Identifies a file by its size, its start and its middle; None if it cannot be read."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            parts = [os.pread(file.fileno(), _SAMPLED_BYTES, at) for at in (0, size // 2)]
    except OSError:
        return None
    return f"{size}:{hashlib.sha256(b''.join(parts)).hexdigest()}"
