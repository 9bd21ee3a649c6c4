"""`bestrq new-task`, its tutorial, and what a run does with a user's code."""

import json
import re
import shlex
import shutil
import sys
from contextlib import chdir

import numpy as np
import pytest
import soundfile

import bestrq_jax
from bestrq_jax.cli import main
from bestrq_jax.errors import UserError
from bestrq_jax.training.config import read_config
from bestrq_jax.training.task_code import task_class
from bestrq_jax.training.trainer import train
from tests.support import REPOSITORY, logged

SMALL = {
    "data.buckets": 1,
    "model.mels": 16,
    "model.hidden": 8,
    "train.rows_per_update": 6,
    "train.learning_rate": 0.02,
    "train.steps": 30,
    "train.eval_every": 15,
}


def fit(folder, workdir, data, changes=()):
    values = SMALL | {"data.train": str(data)} | dict(changes)
    assert train(read_config(str(folder / "config.py"), values), workdir)
    return workdir


def weights_of(run, step=None):
    weights = bestrq_jax.load(run, step=step, trust_code=True).saved.weights
    return {name: np.asarray(value) for name, value in weights.items()}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, people):
    """The folder in which the tutorial's steps were followed, and what its Python left."""
    home, names = tmp_path_factory.mktemp("tutorial"), {}
    shutil.copytree(people.parent, home, dirs_exist_ok=True)
    page = (REPOSITORY / "docs" / "own_task.md").read_text()
    with chdir(home):
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            lines = block.splitlines(keepends=True)
            if kind == "sh":
                for _, *words in map(shlex.split, lines):
                    sizes = [f"--config.{key}={value}" for key, value in SMALL.items()]
                    main(words + sizes * (words[0] == "train"))
            elif kind == "diff":
                old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
                [file] = [file for file in home.glob("voices/*.py") if old in file.read_text()]
                edit(file, old, new)
            elif kind == "python":
                exec(block, names)
    return home, names


@pytest.fixture
def home(tutorial, tmp_path):
    return shutil.copytree(tutorial[0], tmp_path / "moved")


def test_the_tutorial_changes_the_labels_and_the_model(tutorial):
    home, names = tutorial
    assert names["group"] == "child"
    assert list(names["groups"].values()) == ["child", "adult"] * 10
    weights = names["model"].saved.weights
    assert "head.rnn.cell.dense_h.kernel" in weights
    assert np.abs(weights["head.norm.mean"]).max() > 0.01
    assert (home / "exported" / "model.safetensors").exists()
    [details] = (home / "runs/ages/evaluations").iterdir()
    records = list(map(json.loads, details.read_text().splitlines()))
    assert [record["answer"] for record in records] == ["child", "adult"] * 10


def test_new_task_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(SystemExit):
        main(["new-task", str(tmp_path)])
    assert "already holds config.py" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_resumed_run_draws_the_dropout_of_an_unbroken_one(tutorial, tmp_path):
    home = tutorial[0]
    run = shutil.copytree(home / "runs/ages", tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "30")
    commented = shutil.copytree(home / "voices", tmp_path / "voices")
    edit(commented / "task.py", "import jax\n", "# A comment.\nimport jax\n")
    fit(commented, run, home / "people.csv")
    ours, theirs = (weights_of(each, step=30) for each in (run, home / "runs/ages"))
    np.testing.assert_equal(ours, theirs)


def test_edited_code_never_goes_on_from_a_checkpoint(home):
    edit(home / "voices/task.py", "nnx.relu", "nnx.gelu")
    with pytest.raises(UserError, match=r"no longer that of .*assets/task.py"):
        fit(home / "voices", home / "runs/ages", home / "people.csv")
    assert "nnx.relu" in (home / "runs/ages/assets/task.py").read_text()


def test_a_moved_run_needs_only_trust(home):
    shutil.rmtree(home / "voices")
    with pytest.raises(UserError, match="--trust-code"):
        bestrq_jax.load(home / "runs/ages")
    model = bestrq_jax.load(home / "runs/ages", trust_code=True)
    audio, rate = soundfile.read(home / "audio/ben-01.wav")
    assert model.predict(audio, sample_rate=rate) == "adult"


@pytest.mark.parametrize(
    "task",
    [
        "task.py:Classification",
        "planted:Task",
        "bestrq_jax.tasks.ctc/../planted.py:Task",
        "bestrq_jax.tasks.py:Task",
        "bestrq_jax.tasks...planted:Task",
        "bestrq_jax.tasks.ctc:shutil.os",
        "bestrq_jax.tasks.ctc:Path",
        "bestrq_jax.templates.classification:Classification",
        ["planted", "Task"],
        None,
    ],
)
def test_no_name_in_a_runs_config_makes_an_untrusted_open_run_code(home, task, monkeypatch, capsys):
    run, mark = home / "runs/ages", home / "ran"
    for name in ("assets/task.py", "planted.py"):
        (run / name).write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(run)
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"task": task}))
    for words in (["evaluate", run, home / "people.csv"], ["export", run, "--out", home / "out"]):
        with pytest.raises(SystemExit):
            main(list(map(str, words)))
        assert "task" in capsys.readouterr().err
    assert not mark.exists() and "planted" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import numpy as np", "import numpi as np"),
        ("x: jax.Array, real", "x: jax.Array real"),
        ("self.conv(x)", "self.conv(x[..., :3])"),
        ("self.learned.get(self.label(utterance), -1)", "utterance.labels['nothing']"),
    ],
)
def test_a_mistake_shows_the_users_own_line(home, old, new):
    file = home / "voices/task.py"
    edit(file, old, new)
    number = next(n for n, line in enumerate(file.read_text().splitlines(), 1) if new in line)
    with pytest.raises(UserError, match=rf'voices/task.py", line {number}\b') as error:
        fit(home / "voices", home / "runs/new", home / "people.csv")
    assert "site-packages" not in str(error.value)


def test_a_label_that_is_no_number_is_named(home):
    edit(home / "people.csv", "ben-03.wav,41", "ben-03.wav,n/a")
    with pytest.raises(UserError, match='the age of ben-03 is "n/a"'):
        fit(home / "voices", home / "runs/new", home / "people.csv")


def test_code_beside_the_task_file_is_said_not_to_be_kept(home, capsys):
    (home / "voices/layers.py").touch()
    edit(home / "voices/task.py", "import jax\n", "import jax\nimport layers\n")
    with pytest.raises(UserError, match="No module named 'layers'"):
        task_class(f"{home}/voices/task.py:Classification", trust_code=True)
    assert "imports layers from beside it" in capsys.readouterr().err


@pytest.mark.slow
def test_init_from_keeps_the_layers_that_an_edit_left(home, capsys):
    before = weights_of(home / "runs/ages")
    edit(home / "voices/task.py", '"child" if', '"young" if')
    edit(home / "voices/task.py", "self.norm", "self.renamed")
    (home / "runs/ages/assets/task.py").write_text("raise SystemExit")
    changes = {"init_from": str(home / "runs/ages"), "train.learning_rate": 0.0, "train.steps": 1}
    run = fit(home / "voices", home / "runs/new", home / "people.csv", changes)
    assert re.search("Not taken .*: head.output, head.renamed\n", capsys.readouterr().err)
    np.testing.assert_array_equal(weights_of(run)["head.conv.kernel"], before["head.conv.kernel"])


@pytest.mark.slow
def test_regression_learns_a_column_over_a_pretrained_encoder(people, tiny_run, tmp_path):
    main(["new-task", str(tmp_path), "--kind", "regression"])
    changes = {"data.label": "age", "init_from": str(tiny_run), "model.freeze": "encoder"}
    model = bestrq_jax.load(fit(tmp_path, tmp_path / "run", people, changes), trust_code=True)
    ages = np.array(list(model.predict(people).values()))
    assert np.abs(ages - [9, 41] * 10).mean() < 8
    name = "encoder.projection.kernel"
    pretrained = bestrq_jax.load(tiny_run).saved.weights[name]
    np.testing.assert_array_equal(model.saved.weights[name], pretrained)


@pytest.mark.slow
def test_the_sequence_template_learns_its_symbols(beeps, tmp_path):
    main(["new-task", str(tmp_path), "--kind", "sequence"])
    run = fit(tmp_path, tmp_path / "run", beeps, {"train.steps": 60})
    assert logged(run, "valid", "cer")[-1] == 0
