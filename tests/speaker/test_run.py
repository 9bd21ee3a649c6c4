"""Training a speaker model, and using it. All of these share one tiny run."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import bestrq_jax
from bestrq_jax.cli import main
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.speaker import SpeakerID
from bestrq_jax.training import datasets
from bestrq_jax.training.config import read_config
from bestrq_jax.training.run import Run
from tests.speaker.voices import CLASSES, settings, train_voices, voice
from tests.support import (
    assert_same_weights,
    bestrq,
    last_weights,
    logged,
    with_devices,
)


@pytest.fixture
def command(capsys, monkeypatch, model):
    """Runs `bestrq` in this process, on the model that is loaded and compiled already."""
    monkeypatch.setattr("bestrq_jax.inference.loading.load", lambda *_, **__: model)

    def call(*words):
        main(list(map(str, words)))
        return capsys.readouterr().out

    return call


def test_a_folder_of_classes_is_learned_and_tested_on_other_recordings(run, model):
    [test] = logged(run, "test")
    assert (test["error"], test["eer"], test["utterances"]) == (0, 0, 9)
    assert model.classes == sorted(CLASSES)
    corpora = datasets.reopen(Run(run), Run(run).config())
    folders = [{each.path.parent for each in corpora[split]} for split in corpora]
    assert list(map(len, folders)) == [9, 3, 3] and len(set.union(*folders)) == 15


def test_a_result_does_not_depend_on_the_batch(model):
    short, long = voice("ana", 4000), voice("zoë", 40000)
    np.testing.assert_allclose(model.embed([short, long])[0], model.embed(short), atol=1e-5)


def test_the_size_of_a_call_changes_no_result(model):
    clips = [voice("ana", 9000, seed) for seed in range(3)]
    found = model.embed(clips, batch_seconds=1.3)
    np.testing.assert_allclose(found, [model.embed(clip) for clip in clips], atol=1e-5)


@pytest.mark.parametrize("audio", [np.zeros(8000), np.full(1, 0.5), np.full(200, 0.5)])
def test_silence_and_the_shortest_clips_have_finite_vectors(model, audio):
    assert np.isfinite(model.embed(audio)).all()


def test_long_audio_is_the_mean_of_equal_windows(model):
    audio = np.concatenate([voice("ana", 15000), voice("zoë", 15000)])
    halves = model.embed(np.split(audio, 2))
    whole = model.embed(audio, window_seconds=1)
    np.testing.assert_allclose(whole, np.mean(halves, axis=0), atol=1e-5)


def test_verify_uses_the_threshold_of_the_best_validation_unless_given_one(
    run, model, voices, command
):
    [best] = [line for line in logged(run, "valid") if line["step"] == model.saved.step]
    first, same, other = (voices / name for name in ("ana/video0", "ana/video1", "zoë/video0"))
    verdict = json.loads(command("verify", run, first / "0.wav", same / "0.wav"))
    one, two = model.embed([first / "0.wav", same / "0.wav"])
    cosine = one @ two / np.linalg.norm(one) / np.linalg.norm(two)
    expected = {"score": cosine, "threshold": best["threshold"], "same_speaker": True}
    assert verdict == pytest.approx(expected, abs=1e-5)
    assert not model.verify(first / "0.wav", other / "0.wav").same_speaker
    assert model.verify(first / "0.wav", other / "0.wav", threshold=-1).same_speaker
    with pytest.raises(UserError, match="two audio files"):
        model.verify(first, other)


def test_classify_prints_the_good_files_and_names_the_bad(run, voices, tmp_path, command, capsys):
    files = [voices / name / "video0/0.wav" for name in ("zoë", "bo b")]
    (tmp_path / "empty.wav").touch()
    with pytest.raises(SystemExit, match="1"):
        command("classify", run, files[0], tmp_path / "empty.wav", files[1])
    out, err = capsys.readouterr()
    lines = [line.split("\t") for line in out.splitlines()]
    assert [line[:2] for line in lines] == [[str(files[0]), "zoë"], [str(files[1]), "bo b"]]
    assert all(0.5 < float(line[2]) <= 1 for line in lines) and "empty.wav" in err


def test_embed_writes_one_vector_a_file(run, model, voices, tmp_path, command, capsys):
    folder = shutil.copytree(voices / "ana/video0", tmp_path / "in/sub")
    (folder / "2.wav").unlink()
    command("embed", run, folder.parent, "--out", tmp_path / "out")
    vector = np.load(tmp_path / "out/sub/1.npy")
    assert vector.shape == (10,) and vector.dtype == np.float32
    np.testing.assert_allclose(vector, model.embed(folder / "1.wav"), atol=1e-5)
    with pytest.raises(SystemExit):
        command("embed", run, folder, "--out", tmp_path / "out", "--layer=1")
    assert "--layer is for an encoder's frames" in capsys.readouterr().err


def test_trials_name_files_or_utterances_of_the_data(run, voices, tmp_path, command, capsys):
    lists = {
        "vox.txt": "1 ana/video0/0.wav ana/video1/0.wav\n0 ana/video0/0.wav zoë/video0/0.wav\n",
        "kaldi": "ana-video0-0 ana-video1-0 target\nana-video0-0 zoë-video0-0 nontarget\n",
        "vague": "1 0.wav ana/video1/0.wav\n0 ana/video0/0.wav zoë/video0/0.wav\n",
    }
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    details = ("--details", tmp_path / "scores")
    scores = json.loads(command("evaluate", run, tmp_path / "vox.txt", "--root", voices, *details))
    assert (scores["eer"], scores["trials"], scores["utterances"]) == (0, 2, 3)
    assert (
        (tmp_path / "scores").read_text().startswith("ana/video0/0.wav\tana/video1/0.wav\ttarget")
    )
    listed = command("evaluate", run, voices, "--trials", tmp_path / "kaldi", *details)
    assert json.loads(listed) == pytest.approx(scores)
    with pytest.raises(SystemExit):
        command("evaluate", run, voices, "--trials", tmp_path / "vague")
    assert 'line 1: "0.wav" names 15 utterances' in capsys.readouterr().err


def test_unseen_speakers_count_for_the_eer_but_not_the_error(run, voices, tmp_path, command):
    for name, new in zip(CLASSES, ["ana", "bo b", "stranger"], strict=True):
        shutil.copytree(voices / name / "video4", tmp_path / "data" / new)
    words = ("evaluate", run, tmp_path / "data", "--details", tmp_path / "details")
    scores = json.loads(command(*words))
    assert [scores[key] for key in ("error", "eer", "unknown", "utterances")] == [0, 0, 3, 9]


def test_a_validation_speaker_missing_from_training_is_named_before_it_starts(
    voices, tmp_path, capsys
):
    shutil.copytree(voices / "ana", tmp_path / "valid/stranger")
    config = read_config("speaker_id", settings(voices, {"data.valid": tmp_path / "valid"})).config
    run = Run(tmp_path / "run")
    datasets.freeze(run, config, task := SpeakerID(config, run.assets), None)
    assert "data.valid has the spk_id stranger" in capsys.readouterr().err
    task.use(corpora := datasets.reopen(run, config))
    assert task.best_by == "eer" and len(corpora["train"]) == 45


def test_an_update_is_one_call_for_batch_norm_or_the_user_is_told(run, voices):
    corpora, notes = datasets.reopen(Run(run), Run(run).config()), {}
    for seconds in ({}, {"train.seconds_per_device": 2}):
        config = read_config("speaker_id", settings(voices, seconds)).config
        notes[bool(seconds)] = " ".join(SpeakerID(config, run / "assets").use(corpora))
        assert (config.train.seconds_per_device > 7 * 0.64) != bool(seconds)
    assert "as few as 2 utterances" in notes[True] and "batch norm" not in notes[False]


def test_a_stopped_run_resumes_exactly_with_its_running_statistics(run, voices, tmp_path):
    train_voices(tmp_path, voices, {"train.steps": 30})
    assert_same_weights(train_voices(tmp_path, voices), run)


def test_an_export_imports_to_the_same_model(run, model, tmp_path):
    from bestrq_jax.training.exporting import export_run
    from bestrq_jax.training.importing import import_run

    export_run(run, out := tmp_path / "out", suffixes=[".safetensors"])
    import_run(out, read_config("speaker_id"), tmp_path / "back")
    back = bestrq_jax.load(tmp_path / "back")
    assert back.classes == model.classes and back.saved.config.model == model.saved.config.model
    for name, value in model.saved.weights.items():
        np.testing.assert_array_equal(back.saved.weights[name], value)
    text = (out / "hyperparams.yaml").read_text()
    (out / "hyperparams.yaml").write_text(text.replace("std_norm: false", "std_norm: true"))
    with pytest.raises(UserError, match="std_norm True"):
        import_run(out, read_config("speaker_id"), tmp_path / "other")


@pytest.mark.slow
def test_two_devices_and_their_filler_rows_train_as_one(voices, tmp_path):
    few = {"train.steps": 4, "train.learning_rate": 1e-4}
    one = train_voices(tmp_path / "one", voices, few)
    flags = [f"--config.{key}={value}" for key, value in settings(voices, few).items()]
    two = tmp_path / "two"
    bestrq("train", "--config=configs/speaker_id.py", "--workdir", two, *flags, env=with_devices(2))
    for split, name in [("train", "loss"), ("train", "gradient_norm"), ("valid", "threshold")]:
        np.testing.assert_allclose(logged(two, split, name), logged(one, split, name), rtol=2e-3)
    ours, theirs = last_weights(one), last_weights(two)
    for name in (name for name in ours if name.endswith((".mean", ".variance"))):
        assert not np.isin(ours[name], (0, 1)).any()
        np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_init_from_puts_a_frozen_conformer_under_the_pooling(tiny_run, voices, tmp_path):
    overrides = {"init_from": tiny_run, "model.mels": None, "train.steps": 2}
    model = bestrq_jax.load(train_voices(tmp_path / "run", voices, overrides))
    weights, parent = model.saved.weights, bestrq_jax.load(tiny_run).saved.weights
    names = [name for name in parent if name.startswith("encoder.")]
    assert names and all(np.array_equal(weights[name], parent[name]) for name in names)
    assert np.asarray(weights["layer_mix"]).all()
    soundfile.write(tmp_path / "a.wav", voice("ana", 9000), 16000)
    assert model.classify(tmp_path / "a.wav").label in CLASSES
