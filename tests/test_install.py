"""The package works away from its repository."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, bestrq, logged

pytestmark = pytest.mark.slow
CONFIGS = sorted(path.stem for path in (REPOSITORY / "configs").glob("[a-z]*.py"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, tmp_path_factory):
    def pip(*words):
        subprocess.run([sys.executable, "-m", "pip", *words, "-q", "--no-deps"], check=True)

    folder, package = tmp_path_factory.mktemp(request.param), f"git+{REPOSITORY.as_uri()}"
    if request.param == "wheel":
        pip("wheel", package, "--wheel-dir", folder)
        [package] = folder.glob("*.whl")
    pip("install", package, "--target", folder / "site")
    return folder / "site"


@pytest.mark.parametrize("config", CONFIGS)
def test_an_installed_package_runs_every_config_bare(site, tmp_path, config):
    flags = ["--config", f"configs/{config}.py", "--config.train.steps=2"]
    subprocess.run(
        [sys.executable, "-m", "bestrq_jax.main", *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        check=True,
    )
    run = tmp_path / "runs" / f"{config}-demo"
    assert (
        (run / "assets" / "tokenizer.model").exists()
        if config == "tokenizer"
        else logged(run, "valid")
    )
    assert (site / "bestrq_jax" / "report" / "style.css").exists()
    sample = json.loads((run / "config.json").read_text())["data"]["train"]
    assert sample.startswith(str(site))


@pytest.mark.parametrize("site", ["wheel"], indirect=True)
def test_a_new_task_trains_resumes_and_evaluates_in_an_empty_folder(site, tmp_path):
    def installed(*words):
        return bestrq(*words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})

    installed("new-task", "mine")
    installed("train", "--config=mine/config.py", "--config.train.steps=2")
    resumed = installed("train", "--config=mine/config.py", "--config.train.steps=12")
    assert "resuming after step 2" in resumed.stderr
    shutil.rmtree(tmp_path / "mine")
    run = (tmp_path / "runs" / "mine-demo").rename(tmp_path / "moved")
    sample = json.loads((run / "config.json").read_text())["data"]["train"]
    assert sample.startswith(str(site))
    scores = json.loads(installed("evaluate", run, sample, "--trust-code").stdout)
    assert scores["utterances"] == 78 and scores["error"] < 0.3
