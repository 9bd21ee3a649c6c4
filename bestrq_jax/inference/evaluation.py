"""Validation's metrics for a trained run, on any data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bestrq_jax.console import progress, say, warn
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.origin import split_sources
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training import datasets
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.evaluation import Evaluation
from bestrq_jax.training.memory import fit_seconds
from bestrq_jax.training.run import Run
from bestrq_jax.training.steps import Steps
from bestrq_jax.training.task_code import task_class

_LONGEST_SECONDS = 300.0


def evaluate(
    run_path: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    root: str | None = None,
    step: int | None = None,
    precision: str = "auto",
    trust_code: bool = False,
    decode: Mapping[str, Any] | None = None,
    sounds: Mapping[str, str | None] | None = None,
    details: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """`decode` changes the run's own settings, and `sounds` its `noise` and `rir`.

    Each utterance's result goes to the file `details`; by default, one in the run.
    """
    run = Run(run_path)
    config, checkpoints = run.config(), Checkpoints(run.checkpoints)
    config.train.precision = precision
    config.data.update({key: value for key, value in (sounds or {}).items() if value})
    task = task_class(config.task, trust_code=trust_code)(config, run.assets).adjust(decode or {})
    step, config = checkpoints.choose(step), task.config
    corpus, unused = corpus_for(task, os.fspath(data), root)
    steps = Steps(task, config, Devices())
    evaluation = Evaluation(corpus, steps, config, final=True)
    config.train.seconds_per_device = fit_seconds(steps, [evaluation.plan], None)
    weights = checkpoints.load(step, model=steps.abstract_weights)["model"]
    with progress("evaluating", len(corpus)) as advance:
        result = evaluation(weights, advance)
    name = "+".join(source.absolute().stem for source in split_sources(os.fspath(data)))[:100]
    path = Path(details or run.evaluations / f"{name}-{step}.txt").expanduser()
    try:
        result.write_details(task, path)
    except OSError as error:
        warn(f"could not write {path}: {error.strerror}. Give --details another file.")
    return result.scores | {"bad_rows": result.scores["bad_rows"] + unused, "step": step}


def corpus_for(task: Task, data: str, root: str | None = None) -> tuple[Corpus, int]:
    """The rows of `data` that a trained task can be run on, and the count of the others."""
    config = task.config
    if not task.splits_long_audio:
        config.data.max_seconds = max(config.data.max_seconds, _LONGEST_SECONDS)
    mixed_in = datasets.sounds(config) if task.evaluates_with_sounds else {}
    config.data.root = root
    listed = datasets.scan(config, data)
    corpus = datasets.select(listed, config, task, training=False)
    if task.evaluates_with_sounds:
        for note in task.use(mixed_in | {"train": corpus}):
            say(note)
    return corpus, len(listed.left_out) + max(0, len(listed) - len(corpus))
