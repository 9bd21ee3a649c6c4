"""A trained model, read from its run onto one device."""

import os
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from bestrq_jax.models.weights import Skeleton, Weights
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.devices import DTYPES, resolve_precision, with_shardings
from bestrq_jax.training.flax_layers import builder, in_mode
from bestrq_jax.training.run import Run
from bestrq_jax.training.task_code import task_class


class Saved(NamedTuple):
    run: Run
    config: ConfigDict
    task: Task
    step: int
    scores: dict[str, float | None]
    """What validation found at that step, if it ran."""
    skeleton: Skeleton
    weights: Weights

    def model(self, weights: Weights | None = None) -> Any:
        """Set for evaluation. Under `jax.jit`, pass it the weights as an argument."""
        return in_mode(self.skeleton.bind(weights or self.weights))


def open_saved(
    path: str | os.PathLike[str],
    *,
    step: int | None = None,
    precision: str = "auto",
    trust_code: bool = False,
) -> Saved:
    """The best checkpoint, unless `step` names another."""
    run = Run(path)
    config, checkpoints = run.config(), Checkpoints(run.checkpoints)
    task = task_class(config.task, trust_code=trust_code)(config, run.assets)
    step = checkpoints.choose(step)
    dtype = DTYPES[resolve_precision(precision)]
    skeleton = Skeleton(builder(task, dtype))
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    weights = checkpoints.load(step, model=with_shardings(skeleton.shapes, here))["model"]
    return Saved(
        run, config, task, step, checkpoints.progress(step).scores or {}, skeleton, weights
    )
