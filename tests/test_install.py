"""The package works away from its repository."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, TINY, logged


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_bare_job(source, tmp_path):
    def pip(*words):
        subprocess.run([sys.executable, "-m", "pip", *words, "-q", "--no-deps"], check=True)

    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        pip("wheel", package, "--wheel-dir", tmp_path)
        [package] = tmp_path.glob("*.whl")
    pip("install", package, "--target", tmp_path / "site")
    flags = [f"--config.{key}={value}" for key, value in TINY.items()]
    subprocess.run(
        [sys.executable, "-m", "bestrq_jax.main", "--config", "configs/bestrq.py", *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )
    run = tmp_path / "runs" / "bestrq-demo"
    assert logged(run, "valid")
    sample = json.loads((run / "config.json").read_text())["data"]["train"]
    assert sample.startswith(str(tmp_path / "site"))
