"""What `gpu_check` computes on each back end. Each function is meant for a process of its own."""

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models, sides, updates
from bestrq_jax.cli.runtime import prepare_process

_ROWS, _SECONDS = 4, 3.1
# Batch norm over a few whole utterances magnifies rounding.
_SPEAKER_ROWS = 128


class Case(NamedTuple):
    spec: str
    fused: bool = False

    def __str__(self) -> str:
        return self.spec + ", fused attention" * self.fused


CASES = [
    *(Case(spec, fused) for spec in ("bestrq", "bestrq:plus") for fused in (False, True)),
    *(Case(f"{name}:small") for name in ("ctc", "speaker_id", "enhancement", "lm", "asr")),
]


def one_call(case: Case, precision: str, assets: Path) -> tuple[Any, Any]:
    """A task's compiled steps, and a batch for them with padding and a filler row."""
    from bestrq_jax.data.loader import stack_rows
    from bestrq_jax.training.config import read_config
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.steps import Steps
    from bestrq_jax.training.task_code import task_class

    values = {"train.precision": precision, "train.fused_attention": case.fused}
    values |= {"model.layers": 2} if case.spec.startswith("bestrq") else {}
    config = read_config(case.spec, models.settings(case.spec) | values).config
    models.write_labels(case.spec, assets)
    task = task_class(config.task, trust_code=False)(config, assets)
    steps = Steps(task, config, Devices())
    count = _SPEAKER_ROWS if case.spec.startswith("speaker_id") else _ROWS
    drawn = updates.draw_batch(np.random.default_rng(0), case.spec, count, _SECONDS, None)
    rows, samples = updates.loaded_rows(task, drawn)
    return steps, steps.devices.place(stack_rows(task, rows, samples + 8000, count + 1))


def loss_and_gradient(case: Case, precision: str, platform: str) -> tuple[float, np.ndarray]:
    """Of one call of training. Weights, masks and dropout are the same on every back end."""
    os.environ["JAX_PLATFORMS"] = platform
    prepare_process(training=True)
    import jax

    if case.fused:
        # So that a rehearsal takes the kernel too, which it then interprets.
        jax.default_backend = lambda: "gpu"
    with tempfile.TemporaryDirectory() as folder:
        steps, batch = one_call(case, precision, Path(folder))
        weights, scale = steps.initial_weights(np.uint32(0)), np.float32(1)
        zeros, where = steps.zero_gradients(), np.zeros(4, np.uint32)
        gradients, sums = jax.device_get(steps.accumulate(weights, zeros, batch, scale, where))
    loss, trained = sums.metrics["loss"], sorted(steps.skeleton.trained)
    flat = np.concatenate([gradients[name].ravel() for name in trained])
    return float(loss.total.sum() / loss.weight.sum()), flat


def promises(platform: str) -> dict[str, tuple[float, float]]:
    """Each one's largest difference in a short demo run, and what it may be."""
    os.environ["JAX_PLATFORMS"] = platform
    prepare_process()
    import bestrq_jax

    with tempfile.TemporaryDirectory() as folder:
        for name, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
            flags = f"--config.train.steps={steps}", "--config.train.deterministic=true"
            words = "train", "--config=bestrq:streaming", f"--workdir={folder}/{name}", *flags
            sides.bestrq(*words, quiet=True)
        model, resumed = (
            bestrq_jax.load(f"{folder}/{name}", step=6, precision="fp32")
            for name in ("whole", "resumed")
        )
    weights, chunks = model.saved.weights, {"chunk_size": 8, "left_chunks": 2}
    drift = max(abs(weights[name] - resumed.saved.weights[name]).max() for name in weights)
    short, long = (np.random.default_rng(0).uniform(-0.3, 0.3, n) for n in (40_000, 130_000))
    alone, stream = model.embed(short, **chunks), model.stream(**chunks)
    streamed = np.concatenate([stream.push(short), stream.finish()])
    return {
        "A resumed run's weights": (float(drift), 0),
        "Frames beside a longer clip": (
            abs(model.embed([short, long], **chunks)[0] - alone).max(),
            1e-4,
        ),
        "A stream's frames": (abs(streamed - alone).max(), 1e-4),
    }
