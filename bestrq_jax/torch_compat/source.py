"""A folder to import: a checkpoint that SpeechBrain wrote, or an export."""

from collections.abc import Collection
from copy import copy
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat import files, hyperparams
from bestrq_jax.torch_compat.document import top_level
from bestrq_jax.torch_compat.table import Arrays, Shaped, Table, describe

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_WITHOUT_OPTIMISER = "For the weights alone, import a copy of the folder without this file."


class Adam(NamedTuple):
    mu: Arrays
    nu: Arrays
    updates: int
    rate: float


class Source:
    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        """Of a folder of checkpoints, takes the newest, from which SpeechBrain would resume.

        `tokenizer` is a file or a run that takes the place of the folder's own.
        """
        self.tokenizer = tokenizer and Path(tokenizer).expanduser()
        path = path.expanduser().resolve()
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give the folder that holds the .ckpt files.")
        self.folder = path
        # A `save/` also holds the model that its training started from.
        if any(path.glob("CKPT*/CKPT.yaml")) or not self.find("model", "*_model", "asr", "lm"):
            records = [*path.glob("CKPT*/CKPT.yaml"), *path.glob("save/CKPT*/CKPT.yaml")]
            if not records:
                raise UserError(
                    f"{path} holds no model.ckpt and no CKPT folder. Give a SpeechBrain checkpoint"
                    " folder, or the save/ above it."
                )
            self.folder = max(records, key=_saved_at).parent

    def find(self, *names: str) -> Path | None:
        suffixes = (files.CKPT, files.SAFETENSORS)
        patterns = (f"{name}{suffix}" for name in names for suffix in suffixes)
        return next((path for pattern in patterns for path in self.folder.glob(pattern)), None)

    def and_above(self) -> list["Source"]:
        """This one and, if it is a checkpoint, the folder of checkpoints."""
        above = copy(self)
        above.folder = self.folder.parent
        return [self, above] if self.folder.name.startswith("CKPT") else [self]

    def beside(self, *patterns: str) -> Path:
        """A file of labels or tokens, which an experiment keeps in `save/`."""
        for folder, pattern in product([each.folder for each in self.and_above()], patterns):
            if len(found := sorted(folder.glob(pattern))) > 1:
                raise UserError(
                    f"{folder} holds both {found[0].name} and {found[1].name}. Keep one."
                )
            if found:
                return found[0]
        raise UserError(f"{self.folder} has no {' or '.join(patterns)}. Copy it there.")

    def hyperparams(self) -> Path | None:
        """An export's own, or the one that an experiment keeps beside its `save/`."""
        above = self.folder.parent
        folders = [self.folder, above.parent] if above.name == "save" else [self.folder]
        return next(filter(Path.exists, (folder / hyperparams.FILE for folder in folders)), None)

    def tensors(self, name: str, *aliases: str, only: Collection[str] | None = None) -> Arrays:
        """A file's state dict, or `only` some of it, with `name` before each key."""
        if not (path := self.find(name, *aliases)):
            raise UserError(
                f"{self.folder} has no {name}.ckpt. Give a whole checkpoint, and its --config."
            )
        state = {k: v for k, v in files.read(path).items() if only is None or k in only}
        return {f"{name}.{key}": _numbers(value, path, key) for key, value in state.items()}

    def noam_step(self) -> int | None:
        if not (path := self.find("noam_scheduler")):
            return None
        step = files.read(path).get("n_steps")
        if not isinstance(step, int) or step < 0:
            raise UserError(f"{path} has no count of steps under n_steps.")
        return step

    def adam(self, table: Table, shapes: Shaped) -> Adam | None:
        """The moments of the parameters in `table`, if an update has been made."""
        if not (path := self.find("optimizer")):
            return None
        saved, keys = files.read(path), list(table.torch_shapes(shapes))
        try:
            if not saved["state"]:
                return None
            states, rate = _by_parameter(saved, keys, path)
            moments = {
                ours: {key: _numbers(states[key][theirs], path, describe(key)) for key in keys}
                for ours, theirs in _MOMENTS.items()
            }
            # A layer that was dropped from an update does not count it.
            updates = max(int(state["step"]) for state in states.values())
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not Adam's ({error!r}). {_WITHOUT_OPTIMISER}") from None
        mu, nu = (table.from_torch(moments[name], shapes, str(path)) for name in _MOMENTS)
        return Adam(mu, nu, updates, rate)


def _by_parameter(saved: dict[str, Any], keys: list[str], path: Path) -> tuple[dict, float]:
    """Each parameter's state, and the rate. PyTorch stores parameters by number, not by name."""
    counts = [len(group["params"]) for group in saved["param_groups"]]
    if counts != [len(keys)]:
        raise UserError(
            f"{path} has groups of {counts} parameters, but the recipe's optimiser would have one"
            f" of {len(keys)}. {_WITHOUT_OPTIMISER}"
        )
    [group] = saved["param_groups"]
    numbers = dict(zip(keys, group["params"], strict=True))
    if missing := [key for key in keys if numbers[key] not in saved["state"]]:
        raise UserError(f"{path} has no moments for {describe(missing[0])}. {_WITHOUT_OPTIMISER}")
    return {key: saved["state"][numbers[key]] for key in keys}, float(group["lr"])


def _numbers(value: Any, path: Path, key: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray | int | float):
        raise UserError(f"{path} holds a {type(value).__name__} under {key}, not a tensor.")
    if not np.isfinite(value).all():
        raise UserError(f"{path} holds NaN or infinity in {key}. Import an earlier checkpoint.")
    return np.asarray(value)


def _saved_at(record: Path) -> float:
    try:
        return float(top_level(record)["unixtime"].value)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{record} has no unixtime. Name one checkpoint's own folder.") from None
