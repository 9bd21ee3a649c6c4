"""A checkpoint of SpeechBrain's becomes a run like any other."""

import shutil
import warnings

import jax
import numpy as np
import pytest

pytest.importorskip("speechbrain")

import torch
from hyperpyyaml import resolve_references
from orbax.checkpoint import v1 as ocp
from speechbrain.processing.features import InputNormalization

from bestrq_jax.cli import main
from bestrq_jax.torch_compat.bestrq import TABLE
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.config import read_config
from bestrq_jax.training.exporting import export_run
from bestrq_jax.training.importing import import_run
from bestrq_jax.training.saved import open_saved
from tests.support import TINY, last_weights, logged, tiny_request, train_tiny
from tests.torch_compat.models import (
    assert_close,
    drawn_weights,
    our_frames,
    save_run,
    skeleton_of,
    speech,
)
from tests.torch_compat.recipe import assert_same_files, train_in_speechbrain

WITHOUT_SIZES = {key: value for key, value in TINY.items() if not key.startswith("model.")}


def imported(source, out, presets=""):
    import_run(source, tiny_request(presets=presets, base=WITHOUT_SIZES), out)
    return out


def optimiser_state(run, step):
    with warnings.catch_warnings(action="ignore"):  # Orbax would like to be told the devices.
        state = ocp.load(run / "checkpoints" / str(step), checkpointable_name="optimiser")
    return jax.device_get(state)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_in_speechbrain(tmp_path_factory.mktemp("peer") / "save", tiny_request().config, 5)


@pytest.fixture(scope="module")
def run(trained, tmp_path_factory):
    return imported(trained[2], tmp_path_factory.mktemp("imported"))


@pytest.mark.parametrize(
    "presets", ["small", pytest.param("", marks=pytest.mark.slow, id="recipe")]
)
def test_an_import_gives_speechbrains_frames_and_exports_bit_for_bit(shared_data, scratch, presets):
    config, audio = read_config(f"bestrq:{presets}").config, speech(shared_data)
    peer, _, folder = train_in_speechbrain(scratch / "save", config, 1)
    model = open_saved(imported(scratch / "save", scratch / "run")).model()
    for chunks in (None, (8, 2)):
        theirs = peer.frames(torch.from_numpy(audio)[None], chunks=chunks)[0]
        assert_close(our_frames(model, audio, chunks), theirs)
    export_run(scratch / "run", scratch / "out", suffixes=[".ckpt"])
    assert_same_files(scratch / "out", folder)


def test_each_parameter_gets_its_own_moments(trained, run):
    peer, optimiser, _ = trained
    state = optimiser_state(run, 5)
    assert state["count"] == 5
    for ours, theirs in (("mu", "exp_avg"), ("nu", "exp_avg_sq")):
        moments = TABLE.only(state[ours]).to_torch(state[ours])
        for name, parameter in peer.named_parameters():
            np.testing.assert_array_equal(moments[name], optimiser.state[parameter][theirs], name)


def test_pretraining_goes_on_with_the_moments_and_the_rate(run, tiny_corpus, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    before = optimiser_state(run, 5)
    train_tiny(run, tiny_corpus, base=WITHOUT_SIZES)
    [line], after = logged(run), optimiser_state(run, 6)
    assert (line["step"], after["count"]) == (6, 6)
    assert line["learning_rate"] == pytest.approx(0.003 * (3 / 6) ** 0.5)
    for name in before["mu"]:
        # Both moments moved by one gradient, which holds only if both began as imported.
        gradient = (after["mu"][name] - 0.9 * before["mu"][name]) / 0.1
        expected = 0.98 * before["nu"][name] + 0.02 * gradient**2
        np.testing.assert_allclose(after["nu"][name], expected, rtol=1e-3, err_msg=name)
    export_run(run, tmp_path / "out")
    assert torch.load(tmp_path / "out" / "normalizer.ckpt")["count"] > 0


def test_init_from_takes_an_imported_run(run, tiny_corpus, tmp_path):
    overrides = {"init_from": run, "train.steps": 1, "train.learning_rate": 0}
    child = last_weights(train_tiny(tmp_path, tiny_corpus, overrides, base=WITHOUT_SIZES))
    for name, value in last_weights(run).items():
        assert np.array_equal(child[name], value) != (".normaliser." in name), name


def test_a_global_normaliser_is_kept_to_the_last_bit(tmp_path):
    config = tiny_request({"model.normalisation": "fixed"}).config
    peer, _, folder = train_in_speechbrain(tmp_path / "save", config, 1)
    # More frames than a float32 can count.
    peer.normalizer.count = 2**30 + 1
    peer.normalizer._save(folder / "normalizer.ckpt")
    model = open_saved(imported(folder, tmp_path / "run")).model()
    audio = 0.1 * torch.randn(1, 16000)
    assert_close(our_frames(model, audio[0].numpy()), peer.frames(audio)[0])
    export_run(tmp_path / "run", tmp_path / "out")
    assert_same_files(tmp_path / "out", folder)


def test_weights_in_half_precision_are_widened(trained, tmp_path):
    folder = shutil.copytree(trained[2], tmp_path / "source")
    halved = {key: value.bfloat16() for key, value in torch.load(folder / "model.ckpt").items()}
    torch.save(halved, folder / "model.ckpt")
    export_run(imported(folder, tmp_path / "run"), tmp_path / "out")
    for key, value in torch.load(tmp_path / "out" / "model.ckpt").items():
        # The run computes its positions in full precision, so its export must too.
        assert torch.equal(value, halved[key].float()) != ("positional_encoding" in key), key


def test_fine_tunings_normaliser_does_not_crash_without_statistics(run, tmp_path, capsys):
    export_run(run, tmp_path)
    assert "no corpus statistics" in capsys.readouterr().err
    normaliser = InputNormalization(norm_type="global").eval()
    normaliser._load(tmp_path / "normalize.ckpt")
    assert normaliser(torch.randn(1, 9, 16)).isfinite().all()


@pytest.mark.parametrize(
    ("presets", "suffix"), [("", ".ckpt"), ("streaming", ".ckpt"), ("streaming", ".safetensors")]
)
def test_an_export_imports_with_its_features(tmp_path, presets, suffix):
    config = tiny_request({"model.hop_ms": 20}, presets).config
    weights = drawn_weights(skeleton_of(config))
    export_run(save_run(tmp_path / "run", config, weights), tmp_path / "out", suffixes=[suffix])
    back = open_saved(imported(tmp_path / "out", tmp_path / "back"))
    assert back.config.model.to_dict() == config.model.to_dict()
    del weights["encoder.normaliser.frames"]
    jax.tree.map(
        np.testing.assert_array_equal, weights, {name: back.weights[name] for name in weights}
    )


def test_an_experiments_hyperparams_set_the_features(trained, tmp_path):
    config = tiny_request({"model.hop_ms": 20, "model.floor": "fixed"}).config
    run = save_run(tmp_path / "run", config, drawn_weights(skeleton_of(config)))
    export_run(run, tmp_path / "out")
    with (tmp_path / "out" / "hyperparams.yaml").open() as file:
        (tmp_path / "hyperparams.yaml").write_text(resolve_references(file).getvalue())
    shutil.copytree(trained[2].parent, tmp_path / "save")
    options = open_saved(imported(tmp_path / "save", tmp_path / "back")).config.model
    assert (options.hop_ms, options.floor) == (20, "fixed")


def test_the_command_takes_the_newest_checkpoint_of_a_folder(
    trained, tmp_path, monkeypatch, capsys
):
    for name, time in (("CKPT+a", 9.0), ("CKPT+b", 11.0), ("CKPT+c", 10.0)):
        folder = shutil.copytree(trained[2], tmp_path / "save" / name)
        (folder / "CKPT.yaml").write_text(f"unixtime: {time}\n")
        torch.save({"losses": [], "n_steps": int(time)}, folder / "noam_scheduler.ckpt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bestrq_jax.cli.import_.prepare_process", lambda: None)
    main(["import", "save", "--config", "configs/bestrq.py", "--out", "my run"])
    assert Checkpoints(tmp_path / "my run" / "checkpoints").steps() == [11]
    said = capsys.readouterr().err
    assert "set train.learning_rate" in said and "'--workdir=my run'" in said
