"""Export, import and agreement with SpeechBrain."""

import shutil

import jax
import numpy as np
import pytest

import bestrq_jax
from bestrq_jax import UserError
from bestrq_jax.training.config import read_config
from bestrq_jax.training.exporting import export_run
from bestrq_jax.training.importing import import_run
from bestrq_jax.training.saved import open_saved
from tests.enhancement.tiny import ALONE, drawn_run, noise, request
from tests.support import assert_same_weights

OTHER = {"model.layers": 3, "model.window_ms": 25.0, "model.hop_ms": 10.0}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("enhancer")
    run = drawn_run(folder / "run", request(OTHER).config)
    export_run(run, folder / "export", suffixes=[".safetensors"])
    return run, folder / "export"


def test_an_export_imports_with_its_sizes_and_weights(exported, tmp_path):
    run, export = exported
    import_run(export, read_config("enhancement:small"), tmp_path / "run")
    assert_same_weights(tmp_path / "run", run)
    config = open_saved(tmp_path / "run").config
    assert {key: config[key] for key in OTHER} == OTHER


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("n_fft: 400", "n_fft: 512", "n_fft 512"),
        ("sample_rate: 16000", "sample_rate: 8000", "sample_rate 8000"),
        (".STFT\n", ".STFT\n  window_fn: !name:torch.hann_window\n", "hann_window"),
    ],
)
def test_another_transform_is_refused(exported, tmp_path, old, new, named):
    file = shutil.copytree(exported[1], tmp_path / "export") / "hyperparams.yaml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=named):
        import_run(file.parent, read_config("enhancement"), tmp_path / "run")


def speechbrains(run, folder):
    inference = pytest.importorskip("speechbrain.inference.enhancement")
    export_run(run, folder)
    return inference.SpectralMaskEnhancement.from_hparams(str(folder))


@pytest.mark.slow
def test_speechbrain_loads_an_export_of_other_sizes_and_agrees(exported, tmp_path):
    torch = pytest.importorskip("torch")
    theirs, ours = speechbrains(exported[0], tmp_path), bestrq_jax.load(exported[0])
    for samples in (4799, 4800):
        expected = theirs.enhance_batch(torch.tensor(noise((1, samples))), torch.ones(1))[0]
        np.testing.assert_allclose(ours.enhance(noise(samples), **ALONE), expected, atol=1e-5)


@pytest.mark.slow
def test_the_templates_checkpoint_gives_its_audio_and_loss_here(shared_data, tmp_path):
    torch = pytest.importorskip("torch")
    losses = pytest.importorskip("speechbrain.nnet.losses")
    torch.manual_seed(0)
    layers = [
        *(torch.nn.LSTM(257, 256, bidirectional=True), torch.nn.Linear(512, 128)),
        *(torch.nn.LSTM(128, 256, bidirectional=True), torch.nn.Linear(512, 257)),
    ]
    state = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)}).state_dict()
    # Larger than first weights, so that the mask is near 1 and follows the input.
    state = {key: 3 * value for key, value in state.items()}
    state["layers.3.bias"] += 0.7
    (tmp_path / "checkpoint").mkdir()
    torch.save(state, tmp_path / "checkpoint/model.ckpt")
    import_run(tmp_path / "checkpoint", read_config("enhancement"), tmp_path / "run")
    theirs, ours = (
        speechbrains(tmp_path / "run", tmp_path / "out"),
        bestrq_jax.load(tmp_path / "run"),
    )
    loaded = theirs.hparams.model.state_dict()
    assert loaded.keys() == state.keys() and all(loaded[key].equal(state[key]) for key in state)

    file = shared_data / "formats/reference.flac"
    expected = theirs.enhance_file(str(file))
    assert expected.abs().max() > 0.05
    np.testing.assert_allclose(ours.enhance(file), expected, atol=1e-5)

    clean = theirs.load_audio(str(file))[None]
    noisy = clean + torch.tensor(noise(clean.shape) / 4)
    features = theirs.compute_features(noisy)
    masked = theirs.mods.enhance_model(features) * features
    expected = losses.mse_loss(masked, theirs.compute_features(clean), torch.ones(1))
    # Beside a filler row, and padded.
    batch = {"audio": noisy, "clean": clean}
    batch = {name: np.pad(audio, ((0, 1), (0, 3000))) for name, audio in batch.items()}
    batch |= {"samples": np.array([clean.shape[1], 0]), "paired": np.array([True, False])}
    loss = jax.jit(ours.saved.task.loss)(ours.saved.model(), batch, None)["loss"]
    assert loss.total / loss.weight == pytest.approx(expected.item(), rel=1e-5)
