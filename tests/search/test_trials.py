"""Searches whose trials really train, each in its process."""

import json
import shlex
import subprocess
import time

import psutil
import pytest

from bestrq_jax.cli import main
from tests.support import bestrq, command, logged

pytestmark = pytest.mark.slow

TASK = """
import os, signal
import numpy as np
from flax import nnx
from bestrq_jax.tasks.protocol import Metric, Task

class Level(Task):
    def blank(self, samples):
        return {"real": np.zeros((), np.float32)}

    def load(self, utterance, rng, training):
        if self.config.seed == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"real": np.ones(())}

    def build_model(self, rngs, dtype):
        return nnx.Dict(level=nnx.Param(nnx.initializers.zeros(None, (2,))))

    def loss(self, model, batch, seeds):
        rows = batch["real"].sum()
        return {"loss": Metric(rows * (model.level[0] - 1) ** 2, rows)}
"""
CONFIG = """
from bestrq_jax.defaults import base_config

def get_config():
    config = base_config()
    config.task = "task.py:Level"
    config.data.buckets = 1
    config.train.update(rows_per_update=4, steps=6, eval_every=2)
    return config

SEARCH = {"train.learning_rate": (1e-3, 1e-1, "log")}
"""


@pytest.fixture
def words(tmp_path, tiny_corpus):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "config.py").write_text(CONFIG)
    flags = {"config": tmp_path / "config.py", "workdir": tmp_path / "search"}
    flags["config.data.train"] = tiny_corpus
    return ["search", *(f"--{name}={value}" for name, value in flags.items())]


def test_eight_trials_killed_half_way_finish_with_none_repeated(words, tmp_path):
    trials = tmp_path / "search" / "trials"
    with subprocess.Popen(command(*words, "--trials=8")) as first:
        while not (trials / "4" / "checkpoints" / "2").exists() and not (trials / "5").exists():
            assert first.poll() is None
            time.sleep(0.01)
        children = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    # The trial's process must follow its worker.
    deadline = time.monotonic() + 60
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    before = {file: file.stat().st_mtime_ns for file in trials.glob("[0-3]/*.*")}

    again = bestrq(*words, "--trials=8")
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert "trial 3 " not in again.stderr.partition("The best")[0]
    best = json.loads((tmp_path / "search" / "best.json").read_text())
    assert best["trials"]["finished"] + best["trials"]["pruned"] == 8
    configs = [json.loads(file.read_text()) for file in trials.glob("*/config.json")]
    assert len({config["train"]["learning_rate"] for config in configs}) == 8
    assert not list(trials.glob("*/checkpoints"))

    main(shlex.split(again.stdout)[1:])
    retrained = logged(tmp_path / "search" / f"best-{best['trial']}", "valid", "loss")
    assert min(retrained) == best["value"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_wrong_path_stops_the_search_and_a_killed_trial_does_not(words, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*words, "--trials=8", f"--config.data.train={tmp_path / 'typo'}"])
    assert "typo" in capsys.readouterr().err.rpartition("error: ")[2]
    assert [path.name for path in (tmp_path / "search" / "trials").iterdir()] == ["0"]

    main([*words, "--trials=2", "--space=seed=9,1", "--config.train.learning_rate=0.1"])
    said = capsys.readouterr().err
    assert "signal 9" in said and "Trials: 1 finished, 1 failed." in said
