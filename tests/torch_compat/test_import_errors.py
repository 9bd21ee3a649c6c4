"""What cannot be imported is named, runs no code, and leaves nothing behind."""

import os
import re
import shutil

import pytest

pytest.importorskip("speechbrain")

import torch
from torch.torch_version import TorchVersion

from bestrq_jax.errors import UserError
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.importing import import_run
from tests.support import tiny_request
from tests.torch_compat.recipe import train_in_speechbrain

LAYERS = "1.transformer.encoder.layers"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train_in_speechbrain(tmp_path_factory.mktemp("save"), tiny_request().config, 1)[2]


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def assert_refused(source, *parts, overrides=(), presets=""):
    with pytest.raises(UserError, match=".*".join(map(re.escape, parts))):
        import_run(source, tiny_request(overrides, presets, base={}), source.parent / "run")
    assert [path.name for path in source.parent.iterdir()] == ["source"]


def edit(path, change):
    state = torch.load(path)
    change(state)
    torch.save(state, path)


FAULTS = {
    "missing": lambda state, key: state.pop(key),
    "shorter": lambda state, key: state.update({key: state[key][1:]}),
    "narrower": lambda state, key: state.update({key: state[key][..., 1:]}),
    "flat": lambda state, key: state.update({key: state[key].flatten()}),
    "nan": lambda state, key: state[key].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("model", f"{LAYERS}.1.mha_layer.linear_pos.weight"),
        # Sizes are read from these.
        ("model", f"{LAYERS}.0.convolution_module.conv.weight"),
        ("quantizer", "CB"),
    ],
)
def test_a_faulty_tensor_is_named(source, file, key, fault):
    edit(source / f"{file}.ckpt", lambda state: FAULTS[fault](state, key))
    assert_refused(source, key)


@pytest.mark.parametrize("key", ["2.adapter.weight", f"{LAYERS}.2.gate"])
def test_an_extra_tensor_is_named(source, key):
    edit(source / "model.ckpt", lambda state: state.update({key: torch.ones(1)}))
    assert_refused(source, key)


def test_other_position_frequencies_are_refused(source):
    key = "1.transformer.positional_encoding.inv_freq"
    edit(source / "model.ckpt", lambda state: state[key].mul_(2))
    assert_refused(source, key)


def test_a_missing_or_truncated_file_is_named(source):
    (source / "quantizer.ckpt").unlink()
    assert_refused(source, "no quantizer.ckpt")
    os.truncate(source / "model.ckpt", 5000)
    assert_refused(source, "model.ckpt is damaged")
    (source / "model.ckpt").unlink()
    assert_refused(source, "no model.ckpt and no CKPT folder")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["param_groups"][0]["params"].reverse(), "does not fit"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "groups of"),
        (lambda saved: saved["state"].pop(1), "no moments for 0.convblock_0"),
        (lambda saved: saved["state"][0].pop("exp_avg"), "not Adam's"),
    ],
)
def test_moments_that_are_not_the_recipes_are_refused(source, change, message):
    edit(source / "optimizer.ckpt", change)
    assert_refused(source, "optimizer.ckpt", message)


def test_a_request_that_contradicts_the_checkpoint_is_refused(source):
    assert_refused(source, "model.layers is 3 here, but 2", overrides={"model.layers": 3})
    assert_refused(source, "no statistics", "init_from", presets="streaming")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("net: !new:x.TransformerASR {causal: false}", "conformer_activation Swish"),
        ("rate: 8000\nf: !new:x.Fbank\n  sample_rate: !ref <rate>", "sample_rate 8000"),
        ("f: !new:x.Fbank {n_fft: 512}", "n_fft 512"),
        ("n: !new:x.InputNormalization {norm_type: batch}", "norm_type batch"),
        ("f: !new:x.Fbank\n  hop_length: !ref <a> * 2", "hop_length as a plain value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_hyperparams_that_our_model_would_not_equal_are_refused(source, text, message):
    (source / "hyperparams.yaml").write_text(text)
    assert_refused(source, "hyperparams.yaml", message)


def test_a_layer_that_only_the_hyperparams_know_of_is_named(source):
    (source / "hyperparams.yaml").write_text(
        "activation: !name:torch.nn.GELU\n"
        "net: !new:x.TransformerASR\n"
        "  conformer_activation: !ref <activation>\n"
        "  causal: False\n"
        "  num_encoder_layers: 3\n"
    )
    assert_refused(source, f"lacks {LAYERS}.2.")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["model", "normalizer", "optimizer", "noam_scheduler"])
def test_code_in_a_ckpt_file_is_not_run(source, name):
    torch.save({"key": MakesFolder(source.parent / "ran")}, source / f"{name}.ckpt")
    assert_refused(source, f"{name}.ckpt", "never loaded")


def test_code_in_yaml_is_not_run(original, tmp_path):
    folder, ran = shutil.copytree(original, tmp_path / "save" / "CKPT+1"), tmp_path / "ran"
    code = f"a: !apply:os.mkdir ['{ran}']\nb: !!python/object/apply:os.mkdir ['{ran}']\n"
    (folder / "CKPT.yaml").write_text(f"{code}unixtime: 1")
    (folder / "hyperparams.yaml").write_text(code)
    import_run(tmp_path / "save", tiny_request(), tmp_path / "run")
    assert not ran.exists()


def test_a_torch_that_can_be_made_to_run_code_is_refused(source, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    assert_refused(source, "torch>=2.10")


def test_a_folder_with_files_is_never_the_target(source):
    with pytest.raises(UserError, match="already exists"):
        import_run(source, tiny_request(), source)


def test_a_failed_save_leaves_no_run(source, monkeypatch):
    def full_disk(*args, **items):
        raise UserError("no space")

    monkeypatch.setattr(Checkpoints, "save", full_disk)
    assert_refused(source, "no space")
