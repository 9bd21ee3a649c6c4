"""From what a user names (folders, manifests, audio files) to a corpus."""

from collections.abc import Sequence
from pathlib import Path

from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Corpus, LeftOut, Listing, join
from bestrq_jax.data.folders import list_file, list_folder
from bestrq_jax.data.manifests import list_manifest
from bestrq_jax.data.origin import locate, split_sources
from bestrq_jax.errors import UserError

_NAMED_FILES = 10
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def load_corpus(
    sources: str, *, root: str | None = None, splits: str | None = None, cache: Path | None = None
) -> Corpus:
    """The utterances of comma-separated folders, manifests and audio files.

    `root` is what `$data_root` means in manifests. `splits` names the subfolders to use of each
    folder. `cache` is a folder in which a scan keeps what lets it resume.
    """
    return _load(split_sources(sources), root, splits, cache)


def load_source(
    path: Path, *, root: str | None = None, splits: str | None = None, cache: Path | None = None
) -> Corpus:
    """`load_corpus` for one source, whatever its name holds."""
    return _load([path], root, splits, cache)


def list_sources(
    paths: Sequence[Path],
    *,
    root: str | None = None,
    splits: str | None = None,
    cache: Path | None = None,
    verify: bool = False,
) -> list[Listing]:
    """With `verify`, a manifest's durations are not trusted, and every file is opened."""
    names = [name.strip() for name in (splits or "").split(",") if name.strip()]
    _check(paths, names)
    listings = []
    for path in paths:
        origin = locate(path, root)
        if origin.kind == "folder":
            listing = list_folder(origin, names, cache)
        elif origin.kind == "manifest":
            listing = list_manifest(origin, cache, verify)
        else:
            listing = list_file(origin)
        warn_left_out(listing.left_out)
        if not len(listing.samples):
            raise UserError(f"None of the audio in {path} can be used; the warnings say why.")
        listings.append(listing)
    return listings


def warn_left_out(left_out: Sequence[LeftOut]) -> None:
    for path, reason in left_out[:_NAMED_FILES]:
        warn(f"left out {path}: {reason}")
    if len(left_out) > _NAMED_FILES:
        warn(f"left out {len(left_out) - _NAMED_FILES:,} more; `bestrq prepare` lists them all")


def _load(paths: list[Path], root: str | None, splits: str | None, cache: Path | None) -> Corpus:
    return join(list_sources(paths, root=root, splits=splits, cache=cache))


def _check(paths: Sequence[Path], splits: Sequence[str]) -> None:
    """Finds the mistakes that need no scan, before a long one starts."""
    seen = set()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a folder of audio, or a manifest.")
        if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
            raise UserError(f'{path} is a workbook. Save it as "CSV UTF-8", and give that.')
        if path.resolve() in seen:
            raise UserError(f"{path} is named twice. To see more of it, use data.weights.")
        seen.add(path.resolve())
    if splits and not any(path.is_dir() for path in paths):
        raise UserError(f"data.splits names subfolders, but {paths[0]} is not a folder. Drop it.")
