import math
import shutil

import jax
import numpy as np
import optax
import pytest
import soundfile

from bestrq_jax.errors import UserError
from bestrq_jax.inference.evaluation import evaluate
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.optimiser import Optimiser
from tests.support import last_weights, logged, train_tiny


def test_the_first_update_takes_the_warm_up_s_first_rate(tiny_run):
    rates = [1 / 3, 2 / 3, 1, math.sqrt(3 / 4), math.sqrt(3 / 5), math.sqrt(3 / 6)]
    assert logged(tiny_run, name="learning_rate") == pytest.approx(0.003 * np.array(rates))


def test_the_logged_rate_is_the_one_that_was_used(tmp_path, tiny_corpus):
    still, moved = (
        last_weights(train_tiny(tmp_path / str(rate), tiny_corpus, options))["head.bias"]
        for rate in (0, 0.003)
        for options in [{"train.steps": 1, "train.learning_rate": rate}]
    )
    # Adam's first step has the size of its rate.
    np.testing.assert_allclose(np.abs(moved - still), 0.001, rtol=0.01)


def test_an_update_is_clipped_adamw_unless_it_is_not_finite():
    params, gradients = {"w": np.float32([1, -2, 3])}, {"w": np.float32([30, 40, 0.5])}
    optimiser = Optimiser(
        "adamw", None, (0.9, 0.98), 1e-9, weight_decay=0.01, clip_norm=10, loss_scale=1
    )
    plain = optax.chain(
        optax.clip_by_global_norm(10), optax.adamw(0.1, 0.9, 0.98, 1e-9, weight_decay=0.01)
    )
    state, expected, plain_state = optimiser.initial_state(params), params, plain.init(params)
    for factor in (1, 0.01, -3):
        scaled = {"w": gradients["w"] * factor}
        params, state, _ = optimiser.update(
            params, state, scaled, 1.0, 1.0, [0.1] * 2, scaled=False
        )
        changes, plain_state = plain.update(scaled, plain_state, expected)
        expected = optax.apply_updates(expected, changes)
    np.testing.assert_allclose(params["w"], expected["w"], rtol=1e-6)

    broken = {"w": np.float32([1, np.inf, 0])}
    same, after, _ = optimiser.update(params, state, broken, 1.0, 1.0, [0.1] * 2, scaled=False)
    for name in ("mu", "nu", "count"):
        np.testing.assert_equal(jax.device_get(after[name]), jax.device_get(state[name]))
    np.testing.assert_array_equal(same["w"], params["w"])


def test_training_lowers_the_loss_and_keeps_the_quantizer(tmp_path, tiny_corpus, tiny_run):
    run = train_tiny(tmp_path, tiny_corpus, {"train.steps": 200, "train.learning_rate": 0.02})
    assert logged(run, "valid", "loss")[-1] < logged(tiny_run, "valid", "loss")[-1] - 0.3
    for name in ("quantizer.projection", "quantizer.codebook", "encoder.normaliser.mean"):
        np.testing.assert_array_equal(last_weights(run)[name], last_weights(tiny_run)[name])


def test_epochs_end_a_run_too(tmp_path, tiny_corpus):
    run = train_tiny(tmp_path, tiny_corpus, {"train.steps": 99, "train.epochs": 2})
    assert logged(run, name="epoch")[-1] == 2
    assert logged(run, "valid", "step") == [len(logged(run))]


def test_evaluation_repeats_validation_and_takes_every_clip(tmp_path, tiny_corpus):
    valid = shutil.copytree(tiny_corpus, tmp_path / "valid")
    soundfile.write(valid / "blip.wav", np.full(80, 0.1), 16000)
    options = {"data.valid": valid, "data.test": valid, "train.steps": 2}
    run = train_tiny(tmp_path / "run", tiny_corpus, options)
    [validated], [tested] = logged(run, "valid"), logged(run, "test")
    assert validated.pop("split") == "valid"
    assert validated["utterances"] == 22
    assert validated["loss"] == tested["loss"]
    assert evaluate(run, valid) == evaluate(run, valid) == validated


def test_the_best_four_and_the_latest_two_stay(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    model = {"w": jax.device_put(np.ones(2), Devices().replicated)}
    for step, loss in enumerate([3, 1, 4, math.nan, 5, 6, 7, 8], 1):
        checkpoints.save(Progress(step, step, loss), model=model)
    checkpoints.wait()
    kept = [checkpoints.progress(step).valid_loss for step in checkpoints.steps()]
    assert kept == [3, 1, 4, 5, 7, 8]
    assert checkpoints.choose() == 2


def test_mostly_silence_gives_finite_losses_and_a_warning(tmp_path, tiny_corpus, capsys):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    for path in sorted(corpus.iterdir())[2:]:
        soundfile.write(path, np.zeros(soundfile.info(path).frames), 16000)
    run = train_tiny(tmp_path / "run", corpus)
    assert np.isfinite(logged(run, name="loss") + logged(run, "valid", "loss")).all()
    assert logged(run, name="skipped")[-1] == 0
    assert "targets have collapsed" in capsys.readouterr().err


@pytest.mark.slow
def test_an_fp16_overflow_skips_the_update_lowers_the_scale_and_goes_on(tmp_path, tiny_corpus):
    options = {"train.precision": "fp16", "train.loss_scale": 2.0**19, "train.steps": 1}
    skipped = last_weights(train_tiny(tmp_path, tiny_corpus, options))
    assert np.all(skipped["encoder.conformer.norm.scale"] == 1)
    train_tiny(tmp_path, tiny_corpus, options | {"train.steps": 14})
    first, *_, last = logged(tmp_path)
    assert (first["loss"], first["skipped"], first["loss_scale"]) == (None, 1, 2.0**18)
    assert 3 < last["skipped"] < 12
    assert last["loss_scale"] == 2.0 ** (19 - last["skipped"])
    assert math.isfinite(last["loss"])
    assert all(np.isfinite(weight).all() for weight in last_weights(tmp_path).values())


def test_a_long_run_of_skipped_updates_is_an_error(tmp_path, tiny_corpus):
    options = {"train.learning_rate": 1e38, "train.max_skipped": 3}
    with pytest.raises(UserError, match=r"last 3 updates.*not finite"):
        train_tiny(tmp_path, tiny_corpus, options)


def test_bf16_follows_fp32(tmp_path, tiny_corpus, tiny_run):
    losses = logged(train_tiny(tmp_path, tiny_corpus, {"train.precision": "bf16"}), name="loss")
    assert losses != logged(tiny_run, name="loss")
    assert losses == pytest.approx(logged(tiny_run, name="loss"), abs=0.01)


def test_a_shape_that_cannot_fit_is_refused_before_step_one(tmp_path, tiny_corpus, monkeypatch):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    soundfile.write(corpus / "long.flac", np.random.default_rng(0).normal(0, 0.1, 960000), 16000)
    monkeypatch.setattr(Devices, "memory", lambda self: 30 * 2**20)
    with pytest.raises(UserError, match=r"1 x 60 s of audio needs .* Lower data\.max_seconds"):
        train_tiny(tmp_path / "run", corpus, {"data.buckets": 2})
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_bad_files_are_named_and_counted_and_the_rest_trains(tmp_path, tiny_corpus, capsys):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    (corpus / "empty.wav").touch()
    (corpus / "half.flac").write_bytes((corpus / "05.flac").read_bytes()[:20000])
    soundfile.write(corpus / "nan.wav", np.full(40000, np.nan), 16000, "FLOAT")
    options = {"data.valid": tiny_corpus, "train.steps": 99, "train.epochs": 1}
    run = train_tiny(tmp_path / "run", corpus, options)
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("empty.wav", "half.flac", "nan.wav"))
    assert f"; {3 - sum(logged(run, name='bad_rows'))} files left out" in errors
    assert np.isfinite(logged(run, name="loss")).all()


def test_losing_much_of_the_corpus_stops_the_run(tmp_path, tiny_corpus):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    options = {"data.valid": tiny_corpus, "train.steps": 1}
    train_tiny(tmp_path / "run", corpus, options)
    for path in sorted(corpus.iterdir())[:14]:
        path.unlink()
    with pytest.raises(UserError, match=r"could not be read.*data\.max_bad_share"):
        train_tiny(tmp_path / "run", corpus, options | {"train.steps": 20})


def test_a_long_recording_is_split_and_no_audio_is_dropped(tmp_path, tiny_corpus):
    (corpus := tmp_path / "corpus").mkdir()
    soundfile.write(corpus / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 44100 * 35), 44100)
    options = {"data.valid": tiny_corpus, "data.max_seconds": 3, "train.epochs": 1}
    run = train_tiny(tmp_path / "run", corpus, options)
    assert sum(logged(run, name="audio_seconds")) == pytest.approx(35)


def test_tensorboard_shows_what_the_log_holds(tiny_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tiny_run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(logged(tiny_run, name="loss"))
