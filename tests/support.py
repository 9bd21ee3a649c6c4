"""Tiny runs, started in this process or as the command."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]

# Tests that keep to these sizes share their compilations through the cache.
TINY = {
    "data.buckets": 1,
    "model.mels": 16,
    "model.conv_channels": "8,4",
    "model.width": 16,
    "model.heads": 2,
    "model.layers": 2,
    "model.ffn": 32,
    "model.kernel": 7,
    "model.codes": 64,
    "train.steps": 6,
    "train.seconds_per_update": 10,
    "train.learning_rate": 0.003,
    "train.warmup_steps": 3,
    "train.log_every": 1,
}


def tiny_request(overrides=(), presets="", base=TINY, config="bestrq"):
    from bestrq_jax.training.config import read_config

    values = base | dict(overrides)
    return read_config(f"{config}:{presets}", {key: str(value) for key, value in values.items()})


def train_tiny(workdir, data, overrides=(), presets="", base=TINY, config="bestrq"):
    """Trains in this process, and returns `workdir`."""
    from bestrq_jax.training.trainer import train

    request = tiny_request({"data.train": data, **dict(overrides)}, presets, base, config)
    assert train(request, workdir)
    return workdir


def train_words(workdir, data, overrides=(), presets=""):
    """The arguments that start the same run as `train_tiny`."""
    values = TINY | {"data.train": data, **dict(overrides)}
    flags = [f"--config.{key}={value}" for key, value in values.items()]
    return ["train", f"--config=configs/bestrq.py:{presets}", f"--workdir={workdir}", *flags]


def command(*words):
    return [sys.executable, "-m", "bestrq_jax", *map(str, words)]


def with_devices(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}


def bestrq(*words, status=0, **options):
    result = subprocess.run(command(*words), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stderr
    return result


def logged(workdir, split="train", name=None):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [line[name] if name else line for line in lines if line["split"] == split]


def last_weights(workdir):
    import jax

    from bestrq_jax.training.checkpoints import Checkpoints
    from bestrq_jax.training.saved import open_saved

    step = Checkpoints(workdir / "checkpoints").steps()[-1]
    return jax.device_get(open_saved(workdir, step=step).weights)


def assert_same_weights(workdir, other):
    ours, theirs = last_weights(workdir), last_weights(other)
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []
