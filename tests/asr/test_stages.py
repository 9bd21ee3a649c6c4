"""The tokenizer, the language model and the recogniser, from text to transcripts.

They are one file, so that they share one set of runs.
"""

import gzip
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import soundfile

import bestrq_jax
from bestrq_jax.cli import main
from bestrq_jax.data.text import LONGEST_LINE, load_text, read_sentences
from bestrq_jax.data.tokenizer import characters, load_tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.inference.evaluation import evaluate
from bestrq_jax.tasks.lm import LanguageModelling
from bestrq_jax.torch_compat import files, hub
from bestrq_jax.torch_compat.lm import stored_weights, tokenizer_export
from bestrq_jax.training.config import read_config
from bestrq_jax.training.exporting import export_run
from bestrq_jax.training.importing import import_run
from bestrq_jax.training.saved import open_saved
from tests.asr.stages import TINY_DECODER, train_asr, train_lm, train_tokenizer
from tests.ctc.tones import rows_of, sing
from tests.support import assert_same_weights, last_weights, logged

pytestmark = pytest.mark.slow

TEXT = "THE CAT\nSAT, ON\nTHE É MAT\n"


def test_a_sentence_that_lists_column_names_is_no_header(tmp_path):
    lines = ["It takes many things", "such as images, audio, text, and video"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert list(read_sentences(str(tmp_path / "a.txt"))) == lines


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("a", ("\ufeff\n" + TEXT.replace("\n", " \r\n\r\n\ufeff")).encode()),
        ("a.TXT.gz", gzip.compress(TEXT.replace("\n", "\r").encode(), mtime=0)),
        ("a.csv", 'wav,text\nx.wav,THE CAT\ny.wav,"SAT, ON"\nz.wav,\nw.wav,THE É MAT'.encode()),
        ("a.txt", "wav\twrd\nx.wav\tTHE CAT\ny.wav\tSAT, ON\nw.wav\tTHE É MAT".encode()),
        ("a.txt", "My list\n\nwav\twrd\nx\tTHE CAT\ny\tSAT, ON\nw\tTHE É MAT".encode()),
    ],
)
def test_text_reads_the_same_however_it_was_saved_and_needs_no_audio(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(read_sentences(str(tmp_path / name))) == TEXT.splitlines()
    assert [row.labels["wrd"] for row in load_text(str(tmp_path / name))] == TEXT.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", b"A\0B\0", "not UTF-8"),
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", b"A\n" + b"B " * LONGEST_LINE, "line 2: over 100,000 characters"),
        ("a.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged"),
        ("a.csv", b"wav,speaker\nx.wav,1", 'no column "wrd"'),
    ],
    ids=range(6),
)
def test_unusable_text_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_text(str(tmp_path / name))


def test_too_large_a_vocabulary_names_the_size_that_fits_and_the_run_is_then_fixed(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    run, values = tmp_path / "run", {"model.tokens": "bpe"}
    with pytest.raises(UserError, match="at most") as error:
        train_tokenizer(run, text, values)
    values["model.vocabulary"] = size = int(re.search(r"at most (\d+)", str(error.value))[1])
    assert load_tokenizer(train_tokenizer(run, text, values)).size == size
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*.*")}
    train_tokenizer(run, text, values)
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*.*")}
    with pytest.raises(UserError, match=r"model\.tokens is unigram here, but bpe"):
        train_tokenizer(run, text, values | {"model.tokens": "unigram"})
    text.write_text(TEXT + "MORE")
    with pytest.raises(UserError, match="other text"):
        train_tokenizer(run, text, values)
    with pytest.raises(UserError, match="a tokenizer has no model"):
        bestrq_jax.load(run)


def test_perplexity_counts_every_token_and_each_end_once(lm_run, tones):
    saved, (_, texts) = open_saved(lm_run), rows_of(tones / "test.csv")
    rows = [[0, *saved.task.tokenizer.encode(text), 0] for text in texts]
    padded = np.array([np.pad(row, (0, 8 - len(row))) for row in rows])
    log_probs = np.array(jax.jit(lambda x: jax.nn.log_softmax(saved.model()(x)))(padded))
    scores = [log_probs[i, j, t] for i, row in enumerate(rows) for j, t in enumerate(row[1:])]
    found = evaluate(lm_run, tones / "test.csv")
    assert (found["tokens"], found["sentences"]) == (len(scores), 7)
    assert found["perplexity"] == pytest.approx(np.exp(-np.mean(scores)), rel=1e-5)
    assert found["perplexity"] < 4.5 < logged(lm_run, name="perplexity")[0]
    assert not [name for name in logged(lm_run)[0] if "audio" in name]


@pytest.mark.parametrize("most", [2, 3, 7])
def test_the_parts_of_a_long_sentence_predict_each_token_once(most, lm_run, tmp_path):
    (tmp_path / "long.txt").write_text(text := "ABC CAB BB A")
    task = LanguageModelling(read_config("lm", {"data.max_tokens": most}).config, lm_run / "assets")
    parts = task.admit(load_text(str(tmp_path / "long.txt")))
    rows = [task.load(part, None, True) for part in parts]
    assert [t for row in rows for t in row["tokens"][1:]] == [*task.tokens(text), 0]
    assert max(row["length"] for row in rows) <= most
    assert sum(row["ends"] for row in rows) == 1


def test_a_language_model_resumes_exactly_and_fine_tunes(lm_run, tones, tmp_path):
    values = {"tokenizer": lm_run, "data.valid": tones / "valid.csv"}
    train_lm(tmp_path / "run", tones / "train.csv", values | {"train.steps": 8})
    assert_same_weights(train_lm(tmp_path / "run", tones / "train.csv", values), lm_run)
    values = {"init_from": lm_run, "data.valid": tones / "valid.csv", "train.steps": 1}
    tuned = train_lm(tmp_path / "tuned", tones / "train.csv", values)
    assert logged(tuned, name="loss")[0] < logged(lm_run, name="loss")[0] - 0.2


def test_the_recogniser_learns_and_needs_only_its_own_run(asr_run, recogniser, tones):
    [valid] = logged(asr_run, "valid")
    assert valid["wer"] < 0.2 and valid["unfinished"] == 0
    paths, texts = rows_of(tones / "test.csv")
    found = recogniser.transcribe(paths, nbest=2)
    assert found == texts
    assert all(each.finished and [w.word for w in each.words] == each.split() for each in found)


def test_a_language_model_of_another_tokenizer_is_refused(
    recogniser, lm_run, other_lm, tones, tmp_path
):
    assert load_tokenizer(other_lm).size == recogniser.tokenizer.size
    for key, run in (("tokenizer", lm_run), ("init_from", recogniser.saved.run.path)):
        with pytest.raises(UserError, match="another tokenizer"):
            train_asr(tmp_path / key, tones, {key: run, "lm": other_lm})
    with pytest.raises(UserError, match="another tokenizer"):
        recogniser.transcribe(tones / "test0.flac", lm=other_lm)
    with pytest.raises(UserError, match="another tokenizer"):
        evaluate(recogniser.saved.run.path, tones / "test.csv", decode={"lm": other_lm})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "decode.beam is 0"),
        ({"ctc_weight": 1.0}, "below 1"),
        ({"temperature": float("inf")}, "decode.temperature is inf"),
        ({"end_threshold": 1.0}, "above 1, or 0"),
        ({"nbest": 4}, "1 to the beam's 3"),
        ({"ngram": "x.arpa"}, "no setting ngram"),
        ({"window_seconds": 1e4}, "1 to 300"),
    ],
)
def test_settings_out_of_range_are_refused(recogniser, options, message):
    with pytest.raises(UserError, match=message):
        recogniser.transcribe(np.zeros(800, np.float32), **options)


def test_a_long_recording_is_cut_at_its_pauses_and_keeps_its_times(recogniser, tones):
    rng, texts = np.random.default_rng(0), rows_of(tones / "test.csv")[1][1:]
    audio = rng.normal(0, 0.003, 48000 * len(texts))
    for place, sung in enumerate(sing(text, rng) for text in texts):
        audio[48000 * place :][: len(sung)] = sung
    whole, silence = recogniser.transcribe([audio, np.zeros(99000)], nbest=2)
    assert (whole, silence) == (" ".join(texts), "")
    assert [word.start // 3 for word in whole.words] == [n // 2 for n in range(2 * len(texts))]
    best, second = whole.alternatives
    assert best.text == whole != second.text and second.score < best.score


def test_a_decoder_that_never_ends_stops_at_its_own_limit_and_is_flagged(
    recogniser, tones, monkeypatch, capsys
):
    saved, (paths, _) = recogniser.saved, rows_of(tones / "test.csv")
    # Only the letter A is ever possible.
    bias = np.where(np.array(recogniser.tokenizer.pieces) == "A", 0, -np.inf).astype(np.float32)
    weights = saved.weights | {
        "head.bias": jax.device_put(bias, saved.weights["head.bias"].sharding)
    }
    monkeypatch.setattr(recogniser, "saved", saved._replace(weights=weights))
    found = recogniser.transcribe(paths, ctc_weight=0.0)
    assert [len(each) for each in found] == [
        (soundfile.info(p).frames // 160 + 1) // 4 for p in paths
    ]
    assert all(json.loads(each.to_json())["finished"] is False for each in found)
    assert f"never ended the sentence in {paths[0]}" in capsys.readouterr().err


def assert_speechbrain_agrees(recogniser, tones, out):
    torch = pytest.importorskip("torch")
    inference = pytest.importorskip("speechbrain.inference.ASR")
    export_run(recogniser.saved.run.path, out)
    theirs = inference.EncoderDecoderASR.from_hparams(str(out))
    theirs.hparams.asr_model.load_state_dict(torch.load(out / "asr.ckpt"), strict=True)
    paths, _ = rows_of(tones / "test.csv")
    for path, ours in zip(paths, recogniser.transcribe(paths, nbest=2), strict=True):
        audio, whole = (
            torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None],
            torch.ones(1),
        )
        assert theirs.transcribe_batch(audio, whole)[0][0].split() == ours.split() != []
        score = theirs.mods.decoder(theirs.encode_batch(audio, whole), whole)[2]
        best, second = ours.alternatives
        assert best == (ours, pytest.approx(float(score), abs=1e-4)) and second.score < best.score
    return theirs


def assert_same_recogniser(run, back):
    ours, theirs = last_weights(run), last_weights(back)
    del ours["encoder.normaliser.frames"], theirs["encoder.normaliser.frames"]
    np.testing.assert_equal(theirs, ours)
    np.testing.assert_equal(stored_weights(back / "assets"), stored_weights(run / "assets"))
    assert load_tokenizer(back) == load_tokenizer(run)


def test_speechbrain_decodes_the_export_with_every_scorer_and_it_imports_again(
    recogniser, asr_run, tones, tmp_path
):
    scorer = assert_speechbrain_agrees(recogniser, tones, tmp_path / "out").mods.decoder.scorer
    assert {*scorer.full_scorers, *scorer.partial_scorers} == {"rnnlm", "coverage", "ctc"}
    import_run(tmp_path / "out", read_config("asr", {"decode.beam": 5}), tmp_path / "back")
    assert_same_recogniser(asr_run, tmp_path / "back")
    decode = json.loads((tmp_path / "back" / "config.json").read_text())["decode"]
    assert decode == recogniser.saved.config.decode.to_dict() | {"beam": 5, "valid_beam": 8}


def test_a_folder_that_speechbrain_wrote_imports_whole_with_its_search(lm_run, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("speechbrain")
    from hyperpyyaml import load_hyperpyyaml

    yaml = shutil.copy(Path(__file__).with_name("published.yaml"), tmp_path / "hyperparams.yaml")
    theirs = load_hyperpyyaml(yaml.read_text())
    theirs["normalizer"](torch.randn(1, 50, 8), torch.ones(1))
    theirs["normalizer"]._save(tmp_path / "normalizer.ckpt")
    for stem in ("asr", "lm"):
        torch.save(theirs[f"{stem}_model"].state_dict(), tmp_path / f"{stem}.ckpt")
    shutil.copy(lm_run / "assets" / "tokenizer.model", tmp_path / "tokenizer.ckpt")
    import_run(tmp_path, read_config("asr"), run := tmp_path / "run")
    export_run(run, tmp_path / "out")
    for name in ("asr.ckpt", "lm.ckpt", "normalizer.ckpt"):
        before, after = (files.read(folder / name) for folder in (tmp_path, tmp_path / "out"))
        for key in before.keys() | after.keys():
            assert key.endswith(("count", "tracked")) or np.array_equal(before[key], after[key])
    decode = json.loads((run / "config.json").read_text())["decode"]
    found = [decode[key] for key in ("beam", "lm_weight", "lm_temperature", "coverage_weight")]
    assert found == [7, 0.4, 1.1, 0]


def test_a_templates_newest_checkpoint_imports_with_what_lies_above_it(asr_run, lm_run, tmp_path):
    torch = pytest.importorskip("torch")
    export_run(asr_run, save := tmp_path / "save", suffixes=[".ckpt"])
    (checkpoint := save / "CKPT+1").mkdir()
    (checkpoint / "CKPT.yaml").write_text("unixtime: 1")
    (save / "asr.ckpt").rename(checkpoint / "model.ckpt")
    (save / "model.ckpt").write_text("what its training started from")
    old = torch.load(save / "normalizer.ckpt") | {"spk_dict_mean": {}}
    torch.save(old, checkpoint / "normalizer.ckpt")
    hyperparams = (save / "hyperparams.yaml").rename(tmp_path / "hyperparams.yaml")
    import_run(save, read_config("asr"), tmp_path / "run")
    assert_same_recogniser(asr_run, tmp_path / "run")
    hyperparams.write_text(hyperparams.read_text().replace("bos_index: 0", "bos_index: 1"))
    with pytest.raises(UserError, match="bos_index 1"):
        import_run(save, read_config("asr"), tmp_path / "other")


def test_a_language_model_imports_alone_from_either_class(lm_run, tmp_path):
    export_run(lm_run, out := tmp_path / "out", suffixes=[files.SAFETENSORS])
    import_run(out, read_config("lm"), tmp_path / "back")
    state = {k.replace("rnn.rnn", "rnn"): v for k, v in files.read(out / "lm.safetensors").items()}
    (template := tmp_path / "template").mkdir()
    (template / "model.safetensors").write_bytes(files.encode(state, files.SAFETENSORS))
    import_run(template, read_config("lm", {"tokenizer": str(lm_run)}), tmp_path / "other")
    for back in ("back", "other"):
        np.testing.assert_equal(last_weights(tmp_path / back), dict(open_saved(lm_run).weights))


def test_characters_export_as_a_sentencepiece_model_with_the_same_ids():
    import sentencepiece

    ours = characters(["AB É"])
    [content] = tokenizer_export(ours)[1].values()
    theirs = sentencepiece.SentencePieceProcessor(model_proto=content)
    assert theirs.decode_ids(ours.encode("É BA")) == "É BA"
    assert theirs.encode("É BA") == ours.encode("É BA")


def test_only_a_name_goes_to_hugging_face_and_only_for_the_files_needed(
    lm_run, tmp_path, monkeypatch
):
    asked = []

    def download(name, allow_patterns):
        asked.append((name, set(allow_patterns)))
        return tmp_path / "out"

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=download))
    monkeypatch.chdir(tmp_path)
    for mistyped in ("rnus/export", "./speechbrain/x", "hf://../x"):
        with pytest.raises(UserError, match="is not a"):
            import_run(mistyped, read_config("lm"), "run")
    assert not asked
    export_run(lm_run, "out", suffixes=[files.SAFETENSORS])
    import_run("speechbrain/model", read_config("lm"), "run")
    needed = {"lm.ckpt", "model.ckpt", "tokenizer.ckpt", "hyperparams.yaml"}
    assert asked == [("speechbrain/model", needed)]
    assert hub.folder_of("hf://someone/model", []) == tmp_path / "out"


def test_a_transcript_and_its_score_are_the_same_alone_and_beside_thirty_seconds(recogniser, tones):
    audio, options = soundfile.read(tones / "test1.flac")[0], {"nbest": 2, "window_seconds": 30}
    alone = recogniser.transcribe(audio, **options)
    beside, _ = recogniser.transcribe(
        [audio, np.resize(audio, 480000)], batch_seconds=99, **options
    )
    assert beside == alone != ""
    assert beside.alternatives[0].score == pytest.approx(alone.alternatives[0].score, abs=1e-5)


def test_evaluate_takes_flags_and_counts_what_never_ended(asr_run, lm_run, tones, capsys):
    flags = [f"--lm={lm_run}", "--ctc-weight=0", "--max-shift=1", "--coverage-weight=0"]
    main(["evaluate", str(asr_run), str(tones / "test.csv"), *flags])
    scores = json.loads(capsys.readouterr().out)
    assert scores["utterances"] == 7 and scores["wer"] > 0.5
    [details] = (asr_run / "evaluations").glob("test-*.txt")
    assert details.read_text().count("never ended") == scores["unfinished"] > 0


def test_the_recogniser_resumes_exactly_after_its_language_model_is_gone(
    asr_run, lm_run, tones, tmp_path
):
    values = {"lm": shutil.copytree(lm_run, tmp_path / "lm")}
    train_asr(tmp_path / "run", tones, values | {"train.steps": 7})
    shutil.rmtree(tmp_path / "lm")
    assert_same_weights(train_asr(tmp_path / "run", tones, values), asr_run)


def test_a_pretrained_conformer_is_the_encoder_in_speechbrain_too(tiny_run, tones, tmp_path):
    run = train_asr(tmp_path / "run", tones, {"init_from": tiny_run}, TINY_DECODER)
    ours, pretrained = bestrq_jax.load(run), open_saved(tiny_run).weights
    frozen = "encoder.front_end.first.kernel"
    np.testing.assert_array_equal(ours.saved.weights[frozen], pretrained[frozen])
    assert_speechbrain_agrees(ours, tones, tmp_path / "out")
    import_run(tmp_path / "out", read_config("asr"), tmp_path / "back")
    assert_same_recogniser(run, tmp_path / "back")
