"""Checkpoints: Orbax writes and reads them; checksums decide which may be trusted.

Each is a folder named for its step, with the items `model` and `optimiser` and its progress. It
gets that name only when it is whole and its checksums are written.
"""

import json
import math
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from orbax.checkpoint import v1 as ocp

from bestrq_jax.console import warn
from bestrq_jax.errors import UserError
from bestrq_jax.training import cluster
from bestrq_jax.training.run import write_whole

KEEP_BEST, KEEP_LATEST = 4, 2

_CHECKSUMS = "checksums.json"
_PROGRESS = "progress.json"
_UNFINISHED = "unfinished-"


class Progress(NamedTuple):
    step: int = 0
    position: int = 0
    """The updates taken from the batch plan. It differs from `step` only after an import."""
    valid_loss: float | None = None
    rank: float | None = None
    """The validation score by which the lowest checkpoint is the best; by default the loss."""
    scores: dict[str, float | None] | None = None
    """All that validation found at this step."""
    plateaus: int = 0
    annealed_at: float | None = None
    """NewBob's count of validations that stalled, and the last one's score."""

    def next(self) -> "Progress":
        step, position = self.step + 1, self.position + 1
        return Progress(step, position, plateaus=self.plateaus, annealed_at=self.annealed_at)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def progress(self, step: int) -> Progress:
        return Progress(**json.loads((self.folder / str(step) / _PROGRESS).read_bytes()))

    def damage(self, step: int, item: str = "") -> str | None:
        """What is wrong with a checkpoint, or with one item of it, if anything."""
        path = self.folder / str(step)
        try:
            expected = json.loads((path / _CHECKSUMS).read_bytes())
            for name, checksum in expected.items():
                needed = name.startswith(item) or "/" not in name
                if needed and _checksum(path / name) != checksum:
                    return f"{name} has changed"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, AttributeError):
            return f"{_CHECKSUMS} is unreadable"
        return None

    def choose(self, step: int | None = None) -> int:
        """The step whose model to use: `step`, or the intact one that validated best."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train it for longer.")
        if step is not None and step not in steps:
            kept = ", ".join(map(str, steps))
            raise UserError(f"{self.folder.parent} has no checkpoint of step {step}, only {kept}.")
        ranked = dict.fromkeys([*self._by_rank(), *reversed(steps)])
        for candidate in ranked if step is None else [step]:
            if not (damage := self.damage(candidate, "model/")):
                return candidate
            warn(f"checkpoint {candidate} is damaged: {damage}.")
        raise UserError(f"{self.folder} holds no intact checkpoint to use. Restore a backup.")

    def shapes(self, step: int) -> dict[str, Any]:
        """The shape and type of each of the model's arrays."""
        return dict(ocp.metadata(self.folder / str(step), "model").metadata)

    def load(self, step: int, **targets: Any) -> dict[str, Any]:
        """Reads the named items, each into a tree of `jax.ShapeDtypeStruct` with shardings."""
        path = self.folder / str(step)
        # Orbax would find a mismatch only while reading, and answer with pages of tracebacks.
        for item, target in targets.items():
            stored, wanted = _shapes(ocp.metadata(path, item).metadata), _shapes(target)
            for name in stored | wanted:
                if stored.get(name) != wanted.get(name):
                    raise UserError(
                        f"{path} does not fit the config: {item}{name} is"
                        f" {stored.get(name, 'absent')} there, and {wanted.get(name, 'absent')}"
                        " here."
                    )
        return ocp.load_checkpointables(path, targets)

    def recover(self) -> None:
        """Makes the newest checkpoint an intact one. For the process that holds the run's lock."""
        self._clear_unfinished()
        damaged = {}
        for step in reversed(self.steps()):
            if not (damage := self.damage(step)):
                break
            damaged[step] = damage
        else:
            if damaged:
                raise UserError(
                    f"every checkpoint in {self.folder} is damaged (the oldest: {damage})."
                    " Restore a backup, or start again in another --workdir."
                )
        for step, damage in damaged.items():
            aside = self.folder / f"damaged-{step}-{time.time_ns()}"
            (self.folder / str(step)).rename(aside)
            warn(f"checkpoint {step} is damaged ({damage}). It is set aside as {aside}.")

    def save(self, progress: Progress, **items: Any) -> None:
        """Returns once the arrays are copied; the writing goes on behind. All processes call it."""
        self.wait()
        # Orbax gives up on a process that is five minutes late.
        cluster.meet(f"save {progress.step}")
        if not math.isfinite((progress.valid_loss or 0) + (progress.rank or 0)):
            progress = progress._replace(valid_loss=None, rank=None)
        path = self.folder / f"{_UNFINISHED}{progress.step}"
        context = ocp.Context()
        # Sharing out the writing of replicas would compile a slice for every shape and device.
        context.array.saving.use_replica_parallel = False
        # It would spare a fourteenth of the disk, and take most of the time of saving and loading.
        context.array.saving.use_compression = False
        with context:
            writing = self._guarded(progress.step, ocp.save_checkpointables_async, path, items)
        thread = ThreadPoolExecutor(1)
        self._saving = thread.submit(
            self._guarded, progress.step, self._commit, writing, path, progress
        )
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Raises if the save in the background fails."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def check(self) -> None:
        """Raises if the save in the background has failed, without waiting for it."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def _guarded(self, step: int, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            if cluster.is_leader():
                self._clear_unfinished()
            raise UserError(
                f"could not save checkpoint {step} in {self.folder}: {_gist(error)}\n"
                "Earlier checkpoints are whole. Make room, then run the same command to resume."
            ) from error

    def _commit(self, writing: ocp.AsyncResponse, path: Path, progress: Progress) -> None:
        writing.result()
        if not cluster.is_leader():
            return
        (path / _PROGRESS).write_text(json.dumps(progress._asdict()))
        files = sorted(file for file in path.rglob("*") if file.is_file())
        sums = {file.relative_to(path).as_posix(): _checksum(file) for file in files}
        for file in files:
            _sync(file)
        write_whole(path / _CHECKSUMS, json.dumps(sums, separators=(",", ":")))
        _sync(path)
        path.rename(self.folder / str(progress.step))
        # Otherwise a power cut could keep the removals below and lose the new name.
        _sync(self.folder)
        steps = self.steps()
        for old in set(steps) - {*steps[-KEEP_LATEST:], *self._by_rank()[:KEEP_BEST]}:
            # Renamed first, so that a kill never leaves half a checkpoint under a step's name.
            shutil.rmtree((self.folder / str(old)).rename(self.folder / f"{_UNFINISHED}{old}"))

    def _by_rank(self) -> list[int]:
        """The validated steps, best first."""
        known = [self.progress(step) for step in self.steps() if not self.damage(step, _PROGRESS)]
        order = {
            each.step: (loss if each.rank is None else each.rank, loss, -each.step)
            for each in known
            if (loss := each.valid_loss) is not None
        }
        return sorted(order, key=order.__getitem__)

    def _clear_unfinished(self) -> None:
        for path in self.folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): tuple(leaf.shape) for path, leaf in leaves}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _gist(error: BaseException) -> str:
    """The reason in one line, without the source locations that TensorStore adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    if system := re.search(r"\[OS error \d+: ([^\]]+)\]", str(error)):
        return system[1]
    return str(error).partition("\n")[0][:300]
