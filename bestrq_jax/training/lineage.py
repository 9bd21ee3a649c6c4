"""How a config must agree with the run that it resumes, and with the run that it starts from."""

from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.errors import UserError
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training.config import Request, flatten
from bestrq_jax.training.datasets import SOURCE_KEYS
from bestrq_jax.training.run import Run

# Data may move; whether it is the same data is for its frozen list to say.
_MAY_MOVE = (*(f"data.{key}" for key in SOURCE_KEYS), "init_from")
_MAY_CHANGE = ("data.root", "data.max_bad_share")


def inherit(request: Request, task: type[Task], parent: Run) -> None:
    """Gives the request the architecture of the weights in `parent`."""
    inherited = flatten(parent.config())
    for key in task.architecture:
        if key in task.adaptable and key in request.preset_keys:
            continue
        if request.overrides.get(key, inherited[key]) != inherited[key]:
            raise UserError(
                f"{key} is {request.overrides[key]} here, but {inherited[key]} in {parent.path},"
                " whose weights this run takes. Drop the override."
            )
        request.config.update_from_flattened_dict({key: inherited[key]})


def refuse_changes(run: Run, config: ConfigDict) -> None:
    """A run keeps its model, data, seed and update size."""
    stored, given = flatten(run.config()), flatten(config)
    changed = [
        f"{key} is {given[key]} here, but {stored[key]} in the run"
        for key in given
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
    if key in _MAY_CHANGE or (key.startswith("train.") and key != "train.seconds_per_update"):
        return False
    return bool(stored != given)
