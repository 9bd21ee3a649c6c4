"""Small enhancers and sounds. Clips of up to `SAMPLES` share one compiled shape, one at a time."""

from pathlib import Path

import numpy as np
import soundfile

from bestrq_jax.models.weights import Skeleton
from bestrq_jax.tasks.enhancement import Enhancement
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.config import read_config
from bestrq_jax.training.run import Run

SIZES = {"model.width": 8, "model.projection": 4}
SAMPLES = 8000
ALONE = {"batch_seconds": 0.1}


def request(overrides=(), presets=""):
    values = SIZES | dict(overrides)
    return read_config(f"enhancement:{presets}", {key: str(value) for key, value in values.items()})


def shapes_of(config):
    return Skeleton(lambda rngs: Enhancement(config, Path()).build_model(rngs, np.float32)).shapes


def drawn_run(path, config, mask=None):
    """A run of random weights or, with `mask`, one whose mask is that number everywhere."""
    rng, last = np.random.default_rng(0), f"linears.{config.model.layers - 1}"
    weights = {name: rng.uniform(-0.3, 0.3, like.shape) for name, like in shapes_of(config).items()}
    weights[f"{last}.bias"] += 0.5
    if mask is not None:
        weights[f"{last}.kernel"][:], weights[f"{last}.bias"][:] = 0, mask
    run = Run(path)
    run.claim(config="enhancement", presets=[], command="")
    run.write_config(config)
    checkpoints = Checkpoints(run.checkpoints)
    checkpoints.save(Progress(), model={name: np.float32(value) for name, value in weights.items()})
    checkpoints.wait()
    return path


def noise(shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.2, 0.2, shape).astype(np.float32)


def write(path, audio, rate=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, "FLOAT" if path.suffix == ".wav" else None)
    return path
