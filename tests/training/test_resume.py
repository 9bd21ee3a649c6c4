import json
import shutil

import pytest

from bestrq_jax.errors import UserError
from tests.support import TINY, assert_same_weights, last_weights, logged, train_tiny


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


def test_a_higher_step_count_carries_on_exactly(tmp_path, tiny_corpus, tiny_run):
    train_tiny(tmp_path, tiny_corpus, {"train.steps": 2})
    train_tiny(tmp_path, tiny_corpus)
    for name in ("step", "loss", "learning_rate", "audio_seconds"):
        assert logged(tmp_path, name=name) == logged(tiny_run, name=name)
    assert_same_weights(tmp_path, tiny_run)


def test_a_finished_run_is_left_unchanged(copy, tiny_corpus):
    before = contents(copy)
    train_tiny(copy, tiny_corpus)
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("seed", 7, 1000),
        ("model.width", 32, 16),
        ("train.seconds_per_update", 20.0, 10.0),
        ("data.min_seconds", 1.0, 2.0),
    ],
)
def test_a_change_of_what_is_learned_is_refused_with_both_values(
    copy, tiny_corpus, key, value, stored
):
    before = contents(copy)
    with pytest.raises(UserError, match=f"{key} is {value} here, but {stored} in the run"):
        train_tiny(copy, tiny_corpus, {key: value, "train.steps": 9})
    assert contents(copy) == before


def test_a_folder_of_other_files_is_not_taken_over(tmp_path, tiny_corpus):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match=r"not a run, yet holds config\.json"):
        train_tiny(tmp_path, tiny_corpus)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_init_from_inherits_sizes_and_weights_and_outlives_its_parent(copy, tiny_corpus, tmp_path):
    base = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    options = {"init_from": copy, "train.learning_rate": 0, "train.steps": 1}
    child = train_tiny(tmp_path / "child", tiny_corpus, options, base=base)
    assert_same_weights(child, copy)
    shutil.rmtree(copy)
    train_tiny(child, tiny_corpus, options | {"train.steps": 2}, base=base)
    assert logged(child, name="step") == [1, 2]


def test_an_override_that_contradicts_init_from_is_refused(tiny_run, tiny_corpus, tmp_path):
    with pytest.raises(UserError, match=r"model\.layers is 3 here, but 2 in"):
        train_tiny(tmp_path, tiny_corpus, {"init_from": tiny_run, "model.layers": 3})


def test_weights_of_two_layers_never_load_into_three(copy):
    config = json.loads((copy / "config.json").read_text())
    config["model"]["layers"] = 3
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"does not fit.* is \(2, .* there, and \(3, "):
        last_weights(copy)


def test_opening_a_run_imports_no_code_that_it_names(copy):
    config = json.loads((copy / "config.json").read_text()) | {"task": "my_module:Task"}
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="--trust-code"):
        last_weights(copy)
