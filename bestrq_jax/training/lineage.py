"""How a config must agree with the run that it resumes, and with the run that it starts from."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training import cluster, task_code
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.config import Request, flatten
from bestrq_jax.training.datasets import SOURCE_KEYS
from bestrq_jax.training.devices import with_shardings
from bestrq_jax.training.optimiser import ENCODER
from bestrq_jax.training.run import Run
from bestrq_jax.training.steps import Steps

# Data may move; whether it is the same data is for its frozen list to say.
_MAY_MOVE = (
    *(f"data.{key}" for key in SOURCE_KEYS),
    "init_from",
    "tokenizer",
    "lm",
    "decode.ngram",
)
_MAY_CHANGE = ("data.root", "data.max_bad_share")
_UPDATE_SIZE = ("train.seconds_per_update", "train.rows_per_update")
_CONFORMER = {"model.encoder": "conformer"}


def same_task(config: ConfigDict, other: ConfigDict) -> bool:
    """Users' tasks are told apart by the names of their classes."""
    return task_code.stable_name(config.task) == task_code.stable_name(other.task)


def inherit(request: Request, task: type[Task], parent: Run) -> None:
    """Gives the request the architecture of the weights in `parent`."""
    inherited = _CONFORMER | flatten(parent.config())
    # A user's task may have gained keys since.
    keys = tuple(key for key in task.architecture if key in inherited)
    if not same_task(parent.config(), request.config):
        keys = task.encoder_keys
        if not (keys and set(keys) <= inherited.keys() and _CONFORMER.items() <= inherited.items()):
            own = not keys and task_code.file_of(request.config.task)
            remedy = "Set the task's encoder_keys" if own else "Give init_from another run"
            raise UserError(
                f"{parent.path} is a run of {parent.meta()['config']}, with no weights that"
                f" {request.name} can take. {remedy}, or drop it."
            )
    for key in keys:
        if key in task.adaptable and key in request.preset_keys:
            continue
        if request.overrides.get(key, inherited[key]) != inherited[key]:
            raise UserError(
                f"{key} is {request.overrides[key]} here, but {inherited[key]} in {parent.path},"
                " whose weights this run takes. Drop the override."
            )
        request.config.update_from_flattened_dict({key: inherited[key]})


def parent_assets(config: ConfigDict) -> Path | None:
    """Those of the run that `init_from` names, if it is of the same task."""
    if config.init_from and same_task((parent := Run(config.init_from)).config(), config):
        return parent.assets
    return None


def inherited_weights(config: ConfigDict, steps: Steps) -> Weights:
    """From a run of the same task, all that fit; from another's, the encoder. The rest are new."""
    checkpoints, wanted = Checkpoints(Run(config.init_from).checkpoints), steps.abstract_weights
    step, assets = checkpoints.choose(), parent_assets(config)
    start, renewed = ("", steps.task.renewed(assets)) if assets else (ENCODER, ())

    def is_taken(name: str) -> bool:
        return name.startswith(start) and not name.startswith(renewed)

    taken = {name: like for name, like in wanted.items() if is_taken(name)}
    stored = checkpoints.shapes(step)
    if task_code.file_of(config.task):
        taken = _fitting(taken, stored, wanted, config)
    others = {name: like for name, like in stored.items() if name not in taken}
    loaded = checkpoints.load(step, model=taken | with_shardings(others, steps.devices.replicated))
    new = steps.initial_weights(np.uint32(config.seed)) if len(taken) < len(wanted) else {}
    return jax.block_until_ready(new | {name: loaded["model"][name] for name in taken})


def _fitting(taken: Weights, stored: Weights, wanted: Weights, config: ConfigDict) -> Weights:
    """A user's model may have been edited. A layer that has changed in any array is new."""

    def layer(name: str) -> str:
        return name.rpartition(".")[0] or name

    changed = {layer(k) for k in taken if k not in stored or stored[k].shape != taken[k].shape}
    taken = {name: like for name, like in taken.items() if layer(name) not in changed}
    if not taken:
        raise UserError(
            f"no weights of {config.init_from} fit this model by name and shape. A SpeechEncoder"
            " must be the model's `encoder`. Give init_from another run, or drop it."
        )
    new = list(dict.fromkeys(layer(name) for name in wanted if name not in taken))
    if new and cluster.is_leader():
        say(f"Not taken from {config.init_from}: {', '.join(new[:8])}{', ...' * (len(new) > 8)}")
    return taken


def refuse_other_code(run: Run, config: ConfigDict, task: type[Task]) -> None:
    """A checkpoint belongs to the code that trained it."""
    source = task_code.source_of(task)
    if source is not None and not task_code.same_code(source, run.task_file):
        raise UserError(
            f"cannot resume {run.path}: the code in {task_code.file_of(config.task)} is no longer"
            f" that of {run.task_file}.\nUndo the edit, or use another --workdir; there,"
            f" --config.init_from={run.path} keeps the weights that still fit."
        )


def refuse_changes(run: Run, config: ConfigDict) -> None:
    """A run keeps its task, model, data, seed and update size."""
    stored, given = flatten(run.config()), flatten(config)
    for values in (stored, given):
        values["task"] = task_code.stable_name(values["task"])
    changed = [
        f"{key} is {given[key]} here, but {stored[key]} in the run"
        for key in sorted(given, key="task".__ne__)
        if key in stored and _matters(key, stored[key], given[key])
    ]
    if changed:
        more = f"; and {len(changed) - 3} more" if len(changed) > 3 else ""
        raise UserError(
            f"cannot resume {run.path}: {'; '.join(changed[:3])}{more}.\n"
            "Give the run's own values, or start a new run in another --workdir."
        )


def _matters(key: str, stored: Any, given: Any) -> bool:
    if key in _MAY_MOVE:
        return (stored is None) != (given is None)
    if key in _MAY_CHANGE or key.startswith(("decode.", "search.")):
        return False
    if key.startswith("train.") and key not in (*_UPDATE_SIZE, "train.optimiser"):
        return False
    return bool(stored != given)
