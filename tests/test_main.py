"""The main job as a user meets it."""

import gzip
import json
import subprocess
import sys

import pytest

from bestrq_jax.cli import main
from bestrq_jax.training.config import read_config
from tests.support import TINY, bestrq, logged, train_words


def test_the_bare_command_runs_the_demo_and_says_so(tmp_path):
    flags = [f"--config.{key}={value}" for key, value in TINY.items()]
    program = [sys.executable, "-X", "importtime", "-m", "bestrq_jax.main"]
    result = subprocess.run(
        [*program, "--config", "configs/bestrq.py", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert lines[0].startswith("No data.train was given")
    assert lines[-1].endswith("--config configs/bestrq.py:small --config.data.train=FOLDER")
    assert result.stdout == ""
    assert logged(tmp_path / "runs" / "bestrq-demo", name="step")[-1] == TINY["train.steps"]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jax" in imported
    assert not imported & {"av", "librosa", "torch"}


def test_evaluate_prints_one_json_object(tiny_run, tiny_corpus):
    scores = json.loads(bestrq("evaluate", tiny_run, tiny_corpus).stdout)
    assert scores["utterances"] == 21
    assert {"loss", "accuracy", "target_entropy", "code_perplexity"} < set(scores)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["prepare", "audio", "--out", ""], "--out"),
        (["download", "no-such-corpus", "--out= "], "--out"),
        (["export", "", "--out", "folder"], "an argument"),
    ],
)
def test_an_empty_argument_is_never_the_current_folder(words, name, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert capsys.readouterr().err == f"error: {name} is empty. Is a shell variable unset?\n"


def test_profile_writes_a_trace_of_the_steps(tmp_path, tiny_corpus):
    bestrq(*train_words(tmp_path, tiny_corpus), "--profile")
    [trace] = (tmp_path / "profile").rglob("*.trace.json.gz")
    assert "jit__accumulate" in gzip.decompress(trace.read_bytes()).decode()


def test_help_imports_no_jax():
    code = """
import contextlib, sys
from bestrq_jax.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "jax" not in sys.modules
"""
    assert b"usage: bestrq train" in subprocess.check_output([sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config.data.train=gone", "gone does not exist"),
        ("--config.data.train=empty", "empty"),
        ("--config.data.train=", "data.train is empty. Is a shell variable unset?"),
        ("--config.train.step=3", "no key train.step. Did you mean train.steps?"),
        ("--config.dropout=0", "Did you mean model.dropout?"),
        ("--config.train.steps=many", 'train.steps must be a whole number, not "many"'),
        ("--config.train.steps=0", "train.steps is 0, but must be above 0"),
        ("--config.train.precision=fp8", "one of auto, bf16, fp16, fp32"),
        (
            "--config.data.train=. --config.model.heads=7",
            "model.width (576) is not a multiple of model.heads (7)",
        ),
        ("--config.data.train=. --config.model.dropout=1", "model.dropout is 1.0"),
        ("--config.data.train=. --config.data.weights=1,2", "for each of the 1 sources"),
        ("--config=configs/bestrq.py:tiny", 'no preset "tiny". It has small'),
        ("--config=configs/bestq.py", "The built-in ones are configs/bestrq.py"),
        ("--steps=3", "--config.KEY=VALUE"),
    ],
)
def test_a_mistake_gives_a_short_clear_error(words, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bestrq_jax.cli.train.prepare_process", lambda **_: None)
    with pytest.raises(SystemExit, match="1"):
        main(["train", *words.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_presets_combine_and_overrides_win():
    request = read_config("bestrq:small,streaming", {"model.layers": "2", "train.steps": "3e5"})
    model = request.config.model
    assert (model.width, model.floor, model.layers) == (144, "fixed", 2)
    assert request.config.train.steps == 300_000
    assert str(request.default_workdir) == "runs/bestrq-small-streaming"
