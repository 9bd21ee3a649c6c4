"""Fetching, verifying and unpacking archives.

An archive can be terabytes long, so a transfer carries on from the bytes that it already has.
"""

import difflib
import hashlib
import shutil
import tarfile
import urllib.request
import zipfile
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.error import HTTPError

import filelock

from bestrq_jax.console import progress, say
from bestrq_jax.data.catalogue import CATALOGUE, Archive, Download
from bestrq_jax.errors import UserError

_MEGABYTE = 10**6
_TIMEOUT_SECONDS = 60


def download(name: str, out: Path, *, mirror: str | None = None) -> Download:
    """Unpacks a corpus into `out`. `mirror` is the URL of a folder that holds the same archives."""
    if name not in CATALOGUE:
        close = difflib.get_close_matches(name.lower(), CATALOGUE, cutoff=0.5) or CATALOGUE
        raise UserError(f'There is no corpus "{name}". Try {", ".join(close)}.')
    if mirror is not None and not mirror.startswith(("http://", "https://")):
        raise UserError(f'--mirror is "{mirror}". Give a URL that starts with https:// or http://.')
    work = out / ".downloads"
    work.mkdir(parents=True, exist_ok=True)
    for archive in CATALOGUE[name].archives:
        file = archive.url.rpartition("/")[2]
        url = f"{mirror.rstrip('/')}/{file}" if mirror else archive.url
        try:
            with filelock.FileLock(work / f"{file}.lock", blocking=False):
                _install(archive._replace(url=url), file, out, work)
        except filelock.Timeout:
            raise UserError(f"Another `bestrq download` is fetching {file} to {out}.") from None
    return CATALOGUE[name]


def _install(archive: Archive, file: str, out: Path, work: Path) -> None:
    done, staging = work / f"{file}.done", work / f"{file}.unpacking"
    if done.exists() and (out / archive.folder).is_dir():
        say(f"{out / archive.folder} is already there")
        return
    done.unlink(missing_ok=True)
    # An archive that the user fetched some other way is used, and never deleted.
    is_users = (out / file).exists()
    path = out / file if is_users else work / file
    if not is_users:
        _fetch(archive.url, path)
    if (found := _md5(path)) != archive.md5:
        if not is_users:
            path.unlink()
        raise UserError(
            f"{path if is_users else archive.url} has MD5 {found}, not the published "
            f"{archive.md5}. {'Remove it and run' if is_users else 'Run'} the command again."
        )
    shutil.rmtree(staging, ignore_errors=True)
    try:
        _unpack(path, staging)
        _merge(staging, out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    done.touch()
    if not is_users:
        path.unlink()


def _fetch(url: str, path: Path) -> None:
    """Tries again for as long as each attempt gets further."""
    say(f"fetching {url}")
    path.touch()
    while True:
        had = path.stat().st_size
        try:
            return _fetch_rest(url, path, had)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code == 416:
                return None  # There is nothing after the bytes that we have.
            if path.stat().st_size <= had:
                raise UserError(
                    f"Could not fetch {url} ({getattr(error, 'reason', error)}). Run the command "
                    "again to carry on, or put the archive in the --out folder yourself."
                ) from None


def _fetch_rest(url: str, path: Path, had: int) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={had}-"} if had else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        had = had if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        total = had + response.length if response.length else 0
        with (
            path.open("ab" if had else "wb") as file,
            progress(f"{path.name} (MB)", total / _MEGABYTE or None, had / _MEGABYTE) as advance,
        ):
            while chunk := response.read1(_MEGABYTE):
                file.write(chunk)
                advance(len(chunk) / _MEGABYTE)
    if path.stat().st_size < total:
        raise ConnectionError("the connection closed early")


def _md5(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    size = path.stat().st_size / _MEGABYTE
    with path.open("rb") as file, progress(f"verifying {path.name} (MB)", size) as advance:
        while chunk := file.read(_MEGABYTE):
            digest.update(chunk)
            advance(len(chunk) / _MEGABYTE)
    return digest.hexdigest()


def _unpack(path: Path, folder: Path) -> None:
    """Writes plain files alone, and so no link that could lead out of `folder`."""
    folder.mkdir()
    with progress(f"unpacking {path.name} (files)", None) as advance:

        def write(name: str, content: IO[bytes] | None) -> None:
            member = PurePosixPath(name)
            if content is None or member.is_absolute() or ".." in member.parts:
                raise UserError(f'{path.name} holds "{name}", a link or a path that leads outside.')
            (folder / member).parent.mkdir(parents=True, exist_ok=True)
            with content, (folder / member).open("wb") as file:
                shutil.copyfileobj(content, file, _MEGABYTE)
            advance()

        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir():
                        write(entry.filename, zipped.open(entry))
        else:
            with tarfile.open(path) as tar:
                for item in tar:
                    if not item.isdir():
                        write(item.name, tar.extractfile(item) if item.isfile() else None)


def _merge(source: Path, target: Path) -> None:
    """Moves whole folders into place, so that none is ever seen half unpacked.

    LibriSpeech's parts share their top folder. A file that is already there is kept.
    """
    for entry in source.iterdir():
        there = target / entry.name
        if entry.is_dir() and there.is_dir():
            _merge(entry, there)
        elif not there.exists():
            shutil.move(entry, there)
