"""A search's directory, which workers share through its files and their locks alone.

The kernel holds the locks, so a trial that is recorded as running and is not locked was
interrupted, and any worker may carry it on.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import optuna
from optuna.pruners import MedianPruner
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.search.sampling import Direction
from bestrq_jax.training import task_code
from bestrq_jax.training.metrics_log import read_metrics
from bestrq_jax.training.run import Run, write_whole

_STUDY = "search"
_FORMAT_VERSION = 1
# Validations are counted from 1, so no trial is judged by its first.
_PRUNER = MedianPruner(n_startup_trials=3, n_warmup_steps=2)


class _HeldAlready:
    """In place of Optuna's lock file, which outlives a killed worker."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.settings_file = self.path / "search.json"
        self.journal = self.path / "journal.log"
        self.best_file = self.path / "best.json"
        self.task_file = self.path / "assets" / task_code.KEPT_AS
        self.trials = self.path / "trials"

    def run(self, number: int) -> Run:
        return Run(self.trials / str(number))

    @contextmanager
    def joined(self, settings: dict[str, Any], source: bytes | None) -> Iterator[None]:
        """Makes this process a worker of the search that has these settings and this task file."""
        self.path.mkdir(parents=True, exist_ok=True)
        ours = (self.journal, self.best_file, self.task_file.parent, self.trials)
        with ExitStack() as stack:
            with self._locked():
                others = [path.name for path in (*ours, Run(self.path).meta_file) if path.exists()]
                if others and not self.settings_file.exists():
                    raise UserError(
                        f"{self.path} is not a search, yet holds {others[0]}. Use another folder."
                    )
                workers = stack.enter_context((self.path / ".workers").open("a+"))
                if change := self._change(settings, source):
                    if not _take(workers) or self._has_results():
                        raise UserError(
                            f"cannot go on with the search in {self.path}: {change}.\n"
                            "Give the search's own values, or start another in a new --workdir."
                        )
                    self._begin(settings, source)
                fcntl.flock(workers, fcntl.LOCK_SH)
            yield

    @contextmanager
    def study(self, direction: Direction) -> Iterator[optuna.Study]:
        """The study as it is now, which no other worker reads or writes meanwhile."""
        with self._locked():
            if not self._storage.get_all_studies():
                optuna.create_study(storage=self._storage, study_name=_STUDY, direction=direction)
            yield optuna.load_study(study_name=_STUDY, storage=self._storage, pruner=_PRUNER)

    def trial(self, study: optuna.Study, number: int) -> optuna.Trial:
        """A running trial, whichever worker began it."""
        study_id = self._storage.get_study_id_from_name(_STUDY)
        return optuna.Trial(
            study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        )

    def hold(self, number: int) -> IO[str] | None:
        """A file that keeps the trial for this worker until it is closed, unless another has it."""
        run = self.run(number)
        run.path.mkdir(parents=True, exist_ok=True)
        file = (run.path / ".worker").open("a")
        try:
            # A trial's process outlives its killed worker for a moment.
            run.refuse_if_live()
            if _take(file):
                return file
        except UserError:
            pass
        file.close()
        return None

    def tidy(self, number: int) -> None:
        """Leaves an ended trial its config, metrics and log."""
        run = self.run(number)
        for folder in (run.checkpoints, run.data, run.assets):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.path / ".journal-lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                raise UserError(
                    f"cannot lock files in {self.path} ({error.strerror}), as a search must. Use a"
                    " --workdir on another file system."
                ) from None
            self._mend_journal()
            yield

    def _mend_journal(self) -> None:
        """A full disk can cut the last line short, and the next would then be joined to it."""
        with suppress(FileNotFoundError), self.journal.open("rb+") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)

    @cached_property
    def _storage(self) -> JournalStorage:
        lock: Any = _HeldAlready()
        try:
            return JournalStorage(JournalFileBackend(os.fspath(self.journal), lock))
        except ValueError as error:
            raise UserError(f"{self.journal} is damaged: {error}. Restore a backup.") from None

    def _has_results(self) -> bool:
        return self.best_file.exists() or any(
            line["split"] == "valid"
            for path in self.trials.glob("*")
            for line in read_metrics(Run(path))
        )

    def _change(self, settings: dict[str, Any], source: bytes | None) -> str | None:
        try:
            stored = json.loads(self.settings_file.read_bytes())
        except FileNotFoundError:
            return "it has not begun"
        except ValueError as error:
            raise UserError(f"{self.settings_file} is damaged: {error}.") from None
        if stored["format_version"] > _FORMAT_VERSION:
            raise UserError(f"{self.path} is of a newer bestrq_jax. Upgrade it.")
        given, stored = json.loads(json.dumps(settings)), stored["settings"]
        for key in given | stored:
            if (here := given.get(key, "absent")) != (there := stored.get(key, "absent")):
                return f"{key} is {here} here, but {there} in the search"
        if source is not None and not task_code.same_code(source, self.task_file):
            return f"the task's code is no longer that of {self.task_file}"
        return None

    def _begin(self, settings: dict[str, Any], source: bytes | None) -> None:
        """Also replaces a search that never got as far as a validation, as with a mistyped path."""
        self.journal.unlink(missing_ok=True)
        shutil.rmtree(self.trials, ignore_errors=True)
        stored = {"format_version": _FORMAT_VERSION, "settings": settings}
        write_whole(self.settings_file, json.dumps(stored, indent=2) + "\n")
        if source is not None:
            with atomic(self.task_file) as partial:
                partial.write_bytes(source)


def _take(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
