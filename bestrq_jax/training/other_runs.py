"""Opening the runs that a task borrows from, such as a language model's."""

import os

import jax

from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.protocol import OtherRun
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.devices import Devices, with_shardings
from bestrq_jax.training.run import Run


def open_other(path: str | os.PathLike[str]) -> OtherRun:
    run = Run(path)

    def weights() -> Weights:
        checkpoints = Checkpoints(run.checkpoints)
        step = checkpoints.choose()
        shapes = with_shardings(checkpoints.shapes(step), Devices().replicated)
        return jax.device_get(checkpoints.load(step, model=shapes)["model"])

    return OtherRun(run.path, run.config(), run.assets, weights)
