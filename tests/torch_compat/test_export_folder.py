"""What an export does to its folder. None of this needs PyTorch."""

import errno
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from bestrq_jax.errors import UserError
from bestrq_jax.training.exporting import export_run
from tests.support import bestrq, tiny_request, train_tiny
from tests.torch_compat.models import contents, drawn_weights, save_run, skeleton_of

SAFETENSORS = [".safetensors"]


@pytest.fixture(scope="module")
def weights():
    return drawn_weights(skeleton_of(tiny_request().config))


@pytest.fixture(scope="module")
def run(tmp_path_factory, weights):
    losses = {1: 3.0, 2: 1.0, 3: 2.0}
    return save_run(tmp_path_factory.mktemp("run"), tiny_request().config, weights, losses)


@pytest.mark.parametrize(("step", "expected"), [(None, 2), (3, 3)])
def test_the_best_checkpoint_is_exported_unless_a_step_is_named(
    run, weights, tmp_path, step, expected
):
    export_run(run, tmp_path, step=step, suffixes=SAFETENSORS)
    head = load_file(tmp_path / "linear.safetensors")
    np.testing.assert_array_equal(head["w.bias"], weights["head.bias"] + expected)
    np.testing.assert_array_equal(head["w.weight"], weights["head.kernel"].T)


def test_a_moved_run_exports_safetensors_without_its_data_or_torch(tiny_corpus, tmp_path):
    data = shutil.copytree(tiny_corpus, tmp_path / "data")
    moved = shutil.move(train_tiny(tmp_path / "run", data, {"train.steps": 1}), tmp_path / "moved")
    shutil.rmtree(data)
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    out = tmp_path / "out"
    result = bestrq("export", moved, "--out", out, "--format=safetensors", env=environment)
    assert "16 log-mel bins" in result.stderr and "norm_type: sentence" in result.stderr
    stems = ("model", "linear", "quantizer", "normalizer", "normalize")
    assert set(contents(out)) == {"hyperparams.yaml", *(f"{stem}.safetensors" for stem in stems)}


def test_without_torch_the_error_offers_safetensors(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="--format safetensors"):
        export_run(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["hyperparams.yaml", "linear.safetensors", "model.ckpt"])
def test_no_file_is_overwritten_unasked(run, tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(UserError, match=rf"(?s){name}.*--overwrite"):
        export_run(run, tmp_path, suffixes=SAFETENSORS)
    assert contents(tmp_path) == {name: b"mine"}


def test_overwriting_leaves_one_export_and_every_other_file(run, tmp_path):
    for name in ("notes.txt", "model.ckpt", "hyperparams.yaml"):
        (tmp_path / name).write_bytes(b"old")
    export_run(run, tmp_path, suffixes=SAFETENSORS, overwrite=True)
    assert [name for name, content in contents(tmp_path).items() if content == b"old"] == [
        "notes.txt"
    ]


def test_a_full_disk_leaves_the_earlier_export_whole(run, tmp_path, monkeypatch):
    export_run(run, tmp_path, step=1, suffixes=SAFETENSORS)
    before, write = contents(tmp_path), Path.write_bytes

    def fail_on_the_last_file(path, content):
        write(path, content)
        if content.startswith(b"# The encoder"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_last_file)
    with pytest.raises(UserError, match=r"hyperparams\.yaml: No space"):
        export_run(run, tmp_path, step=3, suffixes=SAFETENSORS, overwrite=True)
    assert contents(tmp_path) == before
