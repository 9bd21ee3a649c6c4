"""What a run says of itself as it starts."""

import math

from bestrq_jax import console
from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.loader import Layout
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.training import cluster, datasets
from bestrq_jax.training.checkpoints import Progress
from bestrq_jax.training.run import Run
from bestrq_jax.training.steps import Steps
from bestrq_jax.training.units import AUDIO, Units, units_of


def announce(message: str) -> None:
    """Said by one process for all."""
    if cluster.is_leader():
        console.say(message)


def describe_data(run: Run, steps: Steps, corpora: dict[str, Corpus]) -> None:
    shapes = steps.skeleton.shapes
    parameters, trained = (
        sum(math.prod(shapes[name].shape) for name in names)
        for names in (steps.skeleton.parameters, steps.skeleton.trained)
    )
    announce(f"run:      {run.path}")
    announce(f"devices:  {steps.devices}, {steps.precision}")
    units = units_of(steps.task.config)
    length = datasets.duration if units is AUDIO else units.length
    for split, corpus in corpora.items():
        rows = "clips" if split in datasets.SOUND_KEYS else units.rows
        bad = f"; {len(corpus.left_out):,} files left out" * (
            (split == "train" and units is AUDIO) or bool(corpus.left_out)
        )
        announce(f"{split + ':':10}{len(corpus):,} {rows}, {length(corpus.seconds)}{bad}")
    announce(
        f"model:    {parameters:,} parameters" + f", {trained:,} trained" * (trained < parameters)
    )


def describe_plan(
    plan: TrainingPlan, layout: Layout, progress: Progress, end: int, units: Units
) -> None:
    size = units.length(plan.seconds_per_epoch / plan.updates_per_epoch)
    shapes = zip(layout.rows, plan.buckets, strict=True)
    batches = ", ".join(
        f"{rows} x {units.length(bucket.longest / SAMPLE_RATE, 1)}" for rows, bucket in shapes
    )
    resumed = f", resuming after step {progress.step:,}" if progress.step else ""
    announce(f"updates:  {end:,} of about {size}, {plan.updates_per_epoch:,} an epoch{resumed}")
    announce(f"batches:  {batches} on a device")
