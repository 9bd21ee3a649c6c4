"""The search's decisions, on trials that only write the metrics that training would."""

import json
import math
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.cli import main
from bestrq_jax.errors import UserError
from bestrq_jax.search import searching, worker
from bestrq_jax.search.folder import Folder
from bestrq_jax.search.processes import Ending, Stopped
from bestrq_jax.search.space import as_text, at, describe, read_space
from bestrq_jax.training.config import parse_overrides, read_config


@pytest.fixture
def job(tmp_path, monkeypatch):
    """`curve` gives a trial's validation errors from its config, or how it ends."""
    main(["new-task", str(tmp_path / "own")])
    job = SimpleNamespace(folder=Folder(tmp_path / "search"), own=tmp_path / "own", trained=[])
    job.curve = lambda config: [abs(math.log10(config.train.learning_rate) + 3)]

    def survey(work, log, stop):
        try:
            return Ending("done", work())
        except UserError as error:
            return Ending("error", str(error))

    def trial(work, log, stop, prunes):
        request, folder, _ = work.args
        if folder.name != "control":
            job.trained.append(int(folder.name))
        if isinstance(curve := job.curve(request.config), Ending):
            return curve
        (folder / "checkpoints").mkdir(exist_ok=True)
        for step, error in enumerate(curve, 1):
            line = {"step": step, "split": "valid", "loss": 1.0, "error": error}
            with (folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")
            if step < len(curve) and prunes():
                return Ending("pruned")
        return Ending("done")

    def search(trials, *words):
        config, workdir = job.own / "config.py", job.folder.path
        main(["search", f"--config={config}", f"--workdir={workdir}", f"--trials={trials}", *words])
        return job.folder.best_file.exists() and json.loads(job.folder.best_file.read_text())

    def trials():
        with Folder(job.folder.path).study("minimize") as study:
            return study.trials

    monkeypatch.setattr(searching, "in_process", survey)
    monkeypatch.setattr(worker, "in_process", trial)
    job.search, job.trials = search, trials
    return job


def refusal(capsys, action, *words):
    with pytest.raises(SystemExit) as end:
        action(*words)
    assert end.value.code == 1
    return capsys.readouterr().err.rpartition("error: ")[2]


def test_the_printed_command_has_the_winners_config(job, capsys):
    best = job.search(8, "--config.seed=7", "--space=train.betas=[(0.9, 0.98), (0.8, 0.99)]")
    winner = min(job.trials(), key=lambda trial: trial.value)
    assert (best["trial"], best["value"]) == (winner.number, winner.value)
    assert capsys.readouterr().out == best["command"] + "\n"
    _, _, spec, _, *flags = shlex.split(best["command"])
    config = read_config(spec.removeprefix("--config="), parse_overrides(flags)).config
    assert job.curve(config) == [best["value"]]
    assert (config.seed, as_text(config.train.betas)) == (7, winner.params["train.betas"])
    assert not list(job.folder.trials.glob("*/checkpoints"))


def test_a_task_that_wants_the_highest_score_gets_it(job):
    task = job.own / "task.py"
    task.write_text(task.read_text().replace('best_by = "error"', 'best_by = "-error"'))
    assert job.search(4)["value"] == max(trial.value for trial in job.trials())


@pytest.mark.parametrize(("words", "prunes"), [((), True), (("--no-pruning",), False)])
def test_a_trial_behind_the_median_is_pruned(job, words, prunes):
    job.curve = lambda config: [len(job.trained) / step for step in (1, 2, 3, 4)]
    job.search(4, *words)
    assert [len(trial.intermediate_values) for trial in job.trials()] == [4, 4, 4, 4 - 2 * prunes]


@pytest.mark.parametrize(
    "failure", [Ending("error", "too wide"), Ending("crash", "killed"), [0.0, None]]
)
def test_a_failed_trial_is_recorded_and_the_search_goes_on(job, failure):
    job.curve = lambda config: failure if config.model.hidden > 8 else [0.5]
    best = job.search(9, "--space=model.hidden=8,16,32", "--config.train.learning_rate=0.1")
    assert best["params"] == {"model.hidden": 8}
    assert best["trials"] == {"finished": 1, "pruned": 0, "failed": 2, "running": 0}
    assert sum("error" in trial.user_attrs for trial in job.trials()) == 2


def test_a_mistake_in_every_trial_stops_at_once_and_can_be_mended(job, capsys):
    working, job.curve = job.curve, lambda config: Ending("error", "no such folder")
    assert refusal(capsys, job.search, 8, "--config.data.train=typo") == "no such folder\n"
    assert job.trained == [0]
    job.curve = working
    assert job.search(2, "--config.data.train=right")["trials"]["finished"] == 2


def test_a_stopped_search_goes_on_with_its_trial_after_a_torn_journal(job):
    def stops(config):
        if len(job.trained) == 3:
            raise Stopped
        return [0.5]

    job.curve = stops
    with pytest.raises(SystemExit, match="75"):
        job.search(4)
    interrupted = job.trials()[2].params
    with job.folder.journal.open("a") as file:
        file.write('{"op_code": 4, "wor')
    assert job.search(4)["trials"]["finished"] == 4
    assert job.trained == [0, 1, 2, 2, 3] and job.trials()[2].params == interrupted


def test_workers_share_the_trials_and_repeat_none(job):
    words = ("--space=model.hidden=1:4", "--space=train.learning_rate=0.1,0.2,0.3")
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: job.search(11, *words), range(3)))
    assert sorted(job.trained) == list(range(11))
    assert len({tuple(trial.params.values()) for trial in job.trials()}) == 11


def test_a_live_workers_trial_is_left_to_it(job):
    def beside_another_worker(config):
        if job.trained == [0]:
            job.search(2)
        return [0.5]

    job.curve = beside_another_worker
    assert job.search(2)["trials"]["finished"] == 2
    assert job.trained == [0, 1]


def test_another_config_space_or_task_is_refused(job, capsys):
    job.search(1)
    job.search(1, "--config.train.seconds_per_device=9")
    assert "seed is 3 here, but 1000" in refusal(capsys, job.search, 2, "--config.seed=3")
    assert "space of model.hidden" in refusal(capsys, job.search, 2, "--space=model.hidden=1,2")
    task = job.own / "task.py"
    task.write_text(task.read_text().replace("nnx.relu", "nnx.gelu"))
    assert "the task's code" in refusal(capsys, job.search, 2)
    assert job.trained == [0]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("model.hiden=1,2", "Did you mean model.hidden?"),
        ("model.hidden=1.5,2", "whole number"),
        ("model.hidden=1,,2", "empty value"),
        ("model.hidden=[]", "Give [choices]"),
        ("model.hidden=(1, 2, 3)", "Give [choices]"),
        ("model.hidden", "KEY=RANGE"),
        ("model.hidden=9:3", "low < high"),
        ("train.learning_rate=0:1:log", "0 < low"),
        ("train.schedule=a:b", "list of choices"),
        ("train.schedule=linear,cosine", "no trial can have train.schedule=cosine"),
        ("model.dropout=0:1.5", "no trial can have model.dropout=1.5"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(job, capsys, space, message):
    assert message in refusal(capsys, job.search, 2, f"--space={space}")
    assert not job.folder.path.exists()


def test_a_folder_of_other_files_is_left_alone(job, capsys):
    (job.folder.trials / "mine").mkdir(parents=True)
    assert "is not a search" in refusal(capsys, job.search, 1)
    assert (job.folder.trials / "mine").exists()


def test_without_optuna_the_error_says_what_to_install(job, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install" in refusal(capsys, job.search, 1)


@settings(max_examples=20)
@given(st.lists(st.floats(1e-12, 1e12), min_size=2, max_size=2, unique=True).map(sorted))
def test_both_spellings_of_a_range_reach_the_config_exactly(ends):
    request, key = read_config("bestrq"), "train.learning_rate"
    for text in ("{}:{}:log", "({}, {}, 'log')"):
        dimension = read_space(request, [f"{key}={text.format(*ends)}"])[key]
        assert describe(dimension) == "{} to {}, log".format(*ends)
        assert at(request, {key: dimension.high}).config[key] == ends[1]
