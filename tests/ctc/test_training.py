import json
import shutil

import jax
import numpy as np
import pytest

from bestrq_jax.data.tokenizer import load_tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.inference.evaluation import evaluate
from bestrq_jax.models.ctc import ctc_loss
from bestrq_jax.training.saved import open_saved
from tests.ctc.tones import TINY_CTC, train_ctc
from tests.support import assert_same_weights, last_weights, logged, train_tiny

_loss = jax.jit(jax.value_and_grad(lambda *args: ctc_loss(*args)[0].sum()))


def with_rows(tones, tmp_path, name, change):
    lines = (tones / name).read_text().splitlines()
    rows = [line.split(",") for line in lines[1:]]
    for index, row in enumerate(rows):
        row[1], row[2] = str(tones / row[1]), change(index, row[2])
    path = tmp_path / name
    path.write_text("\n".join([lines[0], *map(",".join, rows)]) + "\n")
    return path


@pytest.mark.parametrize(("frames", "expected"), [(3, 3.29584), (2, 0)])
def test_a_repeat_needs_three_frames_or_is_left_out(frames, expected):
    logits, labels = np.zeros((1, 4, 3), np.float32), np.array([[1, 1, 0]])
    loss, gradient = _loss(logits, np.array([frames]), labels, np.array([2]))
    assert loss == pytest.approx(expected, abs=1e-5)
    assert np.any(gradient) == bool(expected)


def test_the_loss_and_its_gradient_are_torchs():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, 2, (4, 12, 5)).astype("f"), rng.integers(1, 5, (4, 6))
    frames, lengths = np.array([12, 9, 3, 7]), np.array([6, 2, 5, 1])
    loss, gradient = _loss(logits, frames, labels, lengths)
    theirs, others = torch.tensor(logits, requires_grad=True), (labels, frames, lengths)
    total = torch.nn.functional.ctc_loss(
        theirs.log_softmax(-1).transpose(0, 1), *map(torch.tensor, others), 0, "sum", True
    )
    total.backward()
    np.testing.assert_allclose(loss, total.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-4)


def test_it_learns_and_tests_its_best_checkpoint(ctc_run):
    [test], valid = logged(ctc_run, "test"), logged(ctc_run, "valid")
    assert test["wer"] == test["cer"] == 0 and test["utterances"] == 7
    assert open_saved(ctc_run).step == min(valid, key=lambda v: (v["wer"], v["loss"]))["step"]
    assert (ctc_run / "evaluations" / "test.txt").read_text().count("0 wrong of 2") == 7


def test_the_features_are_those_of_pretraining(ctc_run, streaming_run):
    ours, theirs = open_saved(ctc_run), open_saved(streaming_run)
    assert ours.model().encoder.filterbank == theirs.model().encoder.filterbank
    assert ours.config.model.normalisation == "fixed" and ours.config.model.chunk_probability > 0
    for name in ("encoder.normaliser.mean", "encoder.normaliser.std"):
        np.testing.assert_array_equal(ours.weights[name], theirs.weights[name])


@pytest.mark.parametrize(("key", "value", "theirs"), [("mels", 40, 16), ("layers", 3, 2)])
def test_a_contradicting_size_is_refused(tones, tiny_run, tmp_path, key, value, theirs):
    with pytest.raises(UserError, match=f"model.{key} is {value} here, but {theirs} in"):
        train_ctc(tmp_path, tones, {"init_from": tiny_run, f"model.{key}": value})


@pytest.mark.slow
def test_no_layer_is_left_random_when_the_config_claims_more(tones, tiny_run, tmp_path):
    parent = shutil.copytree(tiny_run, tmp_path / "parent")
    config = json.loads((parent / "config.json").read_text())
    config["model"]["layers"] = 3
    (parent / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"does not fit the config.*\(2, .*\(3, "):
        train_ctc(tmp_path / "run", tones, {"init_from": parent, "model.layers": 3})


def test_a_frozen_encoder_keeps_the_pretrained_weights(tones, tiny_run, tmp_path, capsys):
    long = with_rows(tones, tmp_path, "train.csv", lambda i, text: ["A" * 40, "", text][min(i, 2)])
    overrides = {"init_from": tiny_run, "model.freeze": "encoder", "train.steps": 3}
    ours = last_weights(train_ctc(tmp_path / "run", tones, overrides, train=long))
    for name, value in open_saved(tiny_run).weights.items():
        if name.startswith("encoder."):
            np.testing.assert_array_equal(ours[name], value)
    assert np.ptp(ours["head.norms.0.scale"]) > 0
    said = capsys.readouterr().err
    assert "left out 1 of 60 utterances without a value in wrd" in said
    assert "left out 1 of 59 utterances whose transcript is too long" in said


def test_newbob_resumes_exactly(tones, streaming_run, tmp_path):
    # At these rates validation soon stalls.
    values = {"init_from": streaming_run, "train.eval_every": 2, "train.log_every": 1}
    values |= {"train.learning_rate": 1e-5, "train.encoder_learning_rate": 1e-6}
    whole = train_ctc(tmp_path / "whole", tones, values | {"train.steps": 7})
    for steps in (5, 7):
        parts = train_ctc(tmp_path / "parts", tones, values | {"train.steps": steps})
    assert_same_weights(whole, parts)
    last = logged(parts)[-1]
    assert last["learning_rate"] == pytest.approx(1e-5 * 0.5**2)
    assert last["encoder_learning_rate"] == pytest.approx(1e-6 * 0.7**2)


@pytest.mark.parametrize("letters", ["ABC", "XYZ"])
def test_a_recogniser_passes_on_its_output_layer_only_with_its_tokens(
    ctc_run, tones, tmp_path, letters
):
    table = str.maketrans("ABC", letters)
    train = with_rows(tones, tmp_path, "train.csv", lambda _, text: text.translate(table))
    values = {"init_from": ctc_run, "train.steps": 1, "data.valid": train}
    values |= {"train.learning_rate": 0, "train.encoder_learning_rate": 0}
    run = train_ctc(tmp_path / "run", tones, values, train=train)
    ours, theirs = last_weights(run), open_saved(ctc_run).weights
    changed = {name for name in ours if not np.array_equal(ours[name], theirs[name])}
    assert changed == (set() if letters == "ABC" else {"head.output.kernel", "head.output.bias"})
    assert load_tokenizer(run).pieces[2:] == list(letters)


def test_evaluation_counts_every_word_and_aligns_the_errors(ctc_run, tones, tmp_path):
    def change(index, text):
        return [text + " D", text + " A" * 30, text.lower()][min(index, 2)]

    data, details = with_rows(tones, tmp_path, "test.csv", change), tmp_path / "errors.txt"
    scores = evaluate(ctc_run, data, details=details)
    assert (scores["utterances"], scores["too_long"], scores["deletions"]) == (7, 1, 31)
    assert scores["wer"] == pytest.approx(31 / 45)
    assert details.read_text().startswith("test0: 1 wrong of 3\nref: ")


def test_data_without_transcripts_is_refused(tiny_corpus, tmp_path):
    with pytest.raises(UserError, match='no column "wrd"'):
        train_tiny(tmp_path, tiny_corpus, base=TINY_CTC, config="ctc")


def test_a_run_of_another_task_is_not_resumed(tones, tiny_run, tmp_path):
    with pytest.raises(UserError, match=r"cannot resume .*task is .*CTC here"):
        train_ctc(shutil.copytree(tiny_run, tmp_path / "run"), tones)
