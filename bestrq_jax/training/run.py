"""The run directory: its files and its lock."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from ml_collections import ConfigDict

from bestrq_jax.console import warn
from bestrq_jax.data.files import atomic, remove_partials
from bestrq_jax.defaults import base_config
from bestrq_jax.errors import UserError
from bestrq_jax.training import task_code

FORMAT_VERSION = 1

_PACKAGES = ("bestrq_jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Orbax refuses relative paths.
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.json"
        self.meta_file = self.path / "meta.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.assets = self.path / "assets"
        self.task_file = self.assets / task_code.KEPT_AS
        self.checkpoints = self.path / "checkpoints"
        self.data = self.path / "data"
        self.tensorboard = self.path / "tensorboard"
        self.evaluations = self.path / "evaluations"
        self.profile = self.path / "profile"
        self._lock = self.path / ".lock"

    def meta(self) -> dict[str, Any]:
        meta = self._read(self.meta_file)
        version = meta.get("format_version")
        if not isinstance(version, int):
            raise UserError(f"{self.path} is not a run: its meta.json has no format_version.")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this bestrq_jax reads up to"
                f" {FORMAT_VERSION}. Upgrade it."
            )
        return meta

    def config(self) -> ConfigDict:
        """A key that is newer than the run has its default. A task file is the run's own copy."""
        self.meta()
        stored = self._read(self.config_file)
        for name, default in base_config().to_dict().items():
            if isinstance(default, dict):
                stored[name] = default | stored.get(name, {})
        if task_code.file_of(stored.get("task")):
            stored["task"] = task_code.in_file(stored["task"], self.task_file)
        return ConfigDict(stored)

    def write_config(self, config: ConfigDict) -> None:
        values = config.to_dict() | {"task": task_code.stable_name(config.task)}
        write_whole(self.config_file, json.dumps(values, indent=2) + "\n")

    def claim(self, *, config: str, presets: Sequence[str], command: str, **more: Any) -> None:
        """Marks the directory as a run, unless that would put someone else's files at risk."""
        ours = (self.config_file, self.metrics_file, self.assets, self.checkpoints, self.data)
        if self.meta_file.exists():
            self.meta()
        elif taken := [path.name for path in ours if path.exists()]:
            raise UserError(f"{self.path} is not a run, yet holds {taken[0]}. Use another folder.")
        meta = {
            "format_version": FORMAT_VERSION,
            "config": config,
            "presets": list(presets),
            "command": command,
            "versions": {name: _version(name) for name in _PACKAGES},
        }
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(self.meta_file, json.dumps(meta | more, indent=2) + "\n")
        self.assets.mkdir(exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so a dead run's never blocks."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as file:
            try:
                self._take_lock(file, fcntl.LOCK_EX)
            except OSError as error:
                warn(f"cannot lock {self.path} ({error.strerror}); never start two runs in it.")
            for folder in (self.path, self.data):
                remove_partials(folder)
            yield

    def refuse_if_live(self) -> None:
        """Looks at the lock without keeping it."""
        with suppress(OSError), self._lock.open() as file:
            self._take_lock(file, fcntl.LOCK_SH)

    @contextmanager
    def explaining_full_disk(self) -> Iterator[None]:
        """A failed write names no file, so by itself it says neither where nor what to do."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"could not write in {self.path}: {os.strerror(error.errno)}.\n"
                "Make room, then run the same command to resume."
            ) from error

    def _take_lock(self, file: IO[str], kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another run is live in {self.path}. Stop it, or use another --workdir."
            ) from None

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            # JSON has no tuples, and configs have no lists.
            return json.loads(
                file.read_bytes(),
                object_hook=lambda o: {k: tuple(v) if type(v) is list else v for k, v in o.items()},
            )
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{self.path} is not a run: it has no {file.name}. Give the --workdir of a run."
            ) from None
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}.") from None


def write_whole(path: Path, text: str) -> None:
    """Leaves either the old file or the new one, whenever the process or its host dies."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
