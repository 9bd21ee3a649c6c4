"""Validation's metrics for a trained run, on any data."""

import os

from bestrq_jax.console import progress
from bestrq_jax.training import datasets
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.evaluation import Evaluation
from bestrq_jax.training.memory import fit_seconds
from bestrq_jax.training.run import Run, task_class
from bestrq_jax.training.steps import Steps


def evaluate(
    run_path: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    root: str | None = None,
    step: int | None = None,
    precision: str = "auto",
    trust_code: bool = False,
) -> dict[str, float]:
    run = Run(run_path)
    config, checkpoints = run.config(), Checkpoints(run.checkpoints)
    config.train.precision, config.data.root = precision, root
    task = task_class(config.task, trust_code=trust_code)(config)
    step = checkpoints.choose(step)
    corpus = datasets.select(datasets.scan(config, os.fspath(data)), config, task, training=False)
    steps = Steps(task, config, Devices())
    evaluation = Evaluation(corpus, steps, config)
    config.train.seconds_per_device = fit_seconds(steps, [evaluation.plan], None)
    weights = checkpoints.load(step, model=steps.abstract_weights)["model"]
    with progress("evaluating", len(corpus)) as advance:
        scores = evaluation(weights, advance)
    return scores | {"bad_rows": scores["bad_rows"] + len(corpus.left_out), "step": step}
