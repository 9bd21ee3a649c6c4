"""Starting several processes, and the run that they are compared with."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from bestrq_jax.training.checkpoints import Checkpoints
from tests.support import logged

PATIENCE_SECONDS = 300
"""Against hangs only."""
ENDLESS = {"train.steps": 10**6, "train.epochs": 10**5}


def needs(*programs, root=False):
    """Skips a test that cannot run here. Root is for namespaces, so they are tried too."""
    missing = [program for program in programs if not shutil.which(program)]
    if root and not (shutil.which("unshare") and _succeeds("unshare", "--net", "--mount", "true")):
        missing.append("the right to make namespaces")
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def _succeeds(*words):
    return subprocess.run(words, capture_output=True).returncode == 0


def free_coordinator():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def member(rank, coordinator):
    return [f"--coordinator={coordinator}", "--num_processes=2", f"--process_id={rank}"]


def quick(**variables):
    """An environment for several processes. On a CPU, all but one compile anew at every start."""
    return os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **variables}


def meddled(accident, *words):
    return [sys.executable, Path(__file__).with_name("meddle.py"), accident, *words]


def wait_until(condition, *processes):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        for process in processes:
            assert process.poll() is None or condition(), process.messages
        time.sleep(0.02)
    return result


class Process(subprocess.Popen):
    """Its output goes to files, so that it can be read while the process runs."""

    def __init__(self, words, folder, **options):
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            super().__init__(
                list(map(str, words)), stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options
            )

    @property
    def output(self):
        return self._out.read_text()

    @property
    def messages(self):
        return self._err.read_text()

    def reported(self, kind):
        """What `meddle.py` printed."""
        lines = (json.loads(line) for line in self.output.splitlines() if line.startswith('["'))
        return [value for name, value in lines if name == kind]

    def ends_with(self, status):
        assert self.wait(PATIENCE_SECONDS) == status, self.messages
        return self


def saved_steps(workdir):
    return Checkpoints(workdir / "checkpoints").steps()


def last_logged_step(workdir):
    file = workdir / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def assert_follows(workdir, reference, steps):
    """Each of `steps` steps is logged once, with the reference's data, rate and loss."""
    assert logged(workdir, name="step") == list(range(1, steps + 1))
    for name in ("audio_seconds", "learning_rate", "loss"):
        pairs = zip(logged(workdir, name=name), logged(reference, name=name), strict=False)
        np.testing.assert_allclose(*zip(*pairs, strict=True), atol=1e-4, rtol=0, err_msg=name)
