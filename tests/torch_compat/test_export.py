"""Exports load into the installed SpeechBrain, and give our frames there."""

import re

import numpy as np
import pytest

pytest.importorskip("speechbrain")

import torch
from hyperpyyaml import load_hyperpyyaml
from safetensors.torch import load_file
from speechbrain.inference.encoders import WaveformEncoder
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from speechbrain.utils.parameter_transfer import Pretrainer

from bestrq_jax.training.config import read_config
from bestrq_jax.training.exporting import export_run
from bestrq_jax.training.saved import open_saved
from tests.support import REPOSITORY, tiny_request
from tests.torch_compat.models import (
    assert_close,
    drawn_weights,
    our_frames,
    save_run,
    skeleton_of,
    speech,
)

STATE_DICTS = {"model": "model", "linear": "linear", "quantizer": "Quantizer"}


def exported(folder, config):
    """Our model, and the folder of its export."""
    skeleton = skeleton_of(config)
    weights = drawn_weights(skeleton)
    export_run(save_run(folder / "run", config, weights), folder / "out")
    return skeleton.bind(weights), folder / "out"


def built(folder):
    return load_hyperpyyaml((folder / "hyperparams.yaml").read_text())


def pretrained(folder):
    hparams = built(folder)
    hparams["pretrainer"].collect_files(default_source=str(folder))
    hparams["pretrainer"].load_collected()
    return hparams


def their_frames(hparams, audio, chunks):
    encoder = hparams["encoder"].eval()
    features = encoder["normalize"](encoder["compute_features"](torch.from_numpy(audio)[None]))
    chunking = chunks and DynChunkTrainConfig(*chunks)
    return encoder["wrapper"](encoder["CNN"](features), dynchunktrain_config=chunking)[0]


@pytest.mark.parametrize(
    "presets", ["small", pytest.param("", marks=pytest.mark.slow, id="recipe")]
)
def test_an_export_gives_our_frames_in_speechbrain(shared_data, scratch, presets):
    model, out = exported(scratch, read_config(f"bestrq:{presets}").config)
    strict, audio = built(out), speech(shared_data)
    for file, module in STATE_DICTS.items():
        strict[module].load_state_dict(torch.load(out / f"{file}.ckpt"), strict=True)
    for hparams in (strict, pretrained(out)):
        for chunks in (None, (8, 2)):
            assert_close(our_frames(model, audio, chunks), their_frames(hparams, audio, chunks))


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.floor": "fixed", "model.normalisation": "fixed"},
        {"model.floor": "fixed", "model.window_ms": 32, "model.hop_ms": 12.5},
    ],
)
def test_an_export_computes_the_runs_own_features(shared_data, tmp_path, overrides):
    model, out = exported(tmp_path, tiny_request(overrides).config)
    # Digital silence reaches the floor.
    audio = np.pad(speech(shared_data), (3200, 0))
    theirs = WaveformEncoder.from_hparams(str(out))
    frames = theirs.encode_batch(torch.from_numpy(audio)[None], torch.ones(1))
    assert_close(our_frames(model, audio), frames[0])


@pytest.mark.parametrize("name", ["normalizer", "normalize"])
@pytest.mark.parametrize("presets", ["", "streaming"])
def test_a_global_normaliser_takes_the_statistics_under_either_name(tmp_path, presets, name):
    model, out = exported(tmp_path, tiny_request(presets=presets).config)
    normaliser, ours = InputNormalization(norm_type="global"), model.encoder.normaliser
    pretrainer = Pretrainer(loadables={name: normaliser})
    pretrainer.collect_files(default_source=str(out))
    pretrainer.load_collected()
    features = 30 * torch.randn(2, 5000, 16)
    expected = (features.numpy() - ours.mean[...]) / ours.std[...]
    assert_close(expected, normaliser.eval()(features))
    if presets == "streaming":
        # The encoder depends on these statistics, so training must not move them.
        assert_close(expected, normaliser.train()(features))


def test_the_two_formats_hold_the_same(tmp_path):
    _, out = exported(tmp_path, tiny_request().config)
    for name in (*STATE_DICTS, "normalizer", "normalize"):
        state = torch.load(out / f"{name}.ckpt", weights_only=True)
        state = {key: torch.as_tensor(value) for key, value in state.items()}
        torch.testing.assert_close(load_file(out / f"{name}.safetensors"), state, rtol=0, atol=0)


def test_the_manual_goes_from_a_run_to_a_fine_tuning_step(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_run(tiny_run, "exported")
    manual = (REPOSITORY / "docs" / "pytorch.md").read_text()
    load, step, *others = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    names = {}

    def assert_our_frames():
        audio = names["audio"][:1]
        theirs = names["encoder"].eval()(audio, torch.ones(1))[0]
        assert_close(our_frames(open_saved(tiny_run).model(), audio[0].numpy()), theirs)

    exec(load, names)
    assert_our_frames()
    before = [parameter.clone() for parameter in names["encoder"].parameters()]
    exec(step, names)
    assert names["loss"].isfinite()
    assert not any(map(torch.equal, before, names["encoder"].parameters()))
    exec("\n".join(others), names)
    assert_our_frames()
