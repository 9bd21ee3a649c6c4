import io
import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import bestrq_jax
from bestrq_jax.audio.live import read_encoded
from bestrq_jax.cli import main
from bestrq_jax.data.tokenizer import Characters
from bestrq_jax.decoding.ctc import Hypothesis, greedy
from bestrq_jax.errors import UserError
from bestrq_jax.inference.ctc import TextStream
from bestrq_jax.inference.probing import probe
from bestrq_jax.inference.transcripts import Transcript
from tests.ctc.tones import LETTER_SECONDS, rows_of, sing
from tests.support import command

TEXT = "AB C BA CB A"


@pytest.fixture(scope="module")
def audio():
    return sing(TEXT, np.random.default_rng(5))


@pytest.fixture
def transcribe(ctc_run, capsys, monkeypatch):
    monkeypatch.setattr("bestrq_jax.cli.options.prepare_process", lambda: None)

    def run(*words, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped))))
        capsys.readouterr()
        main(["transcribe", str(ctc_run), *map(str, words)])
        return capsys.readouterr().out

    return run


def encoded(audio, kind, rate=16000):
    soundfile.write(file := io.BytesIO(), audio, rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("settings", [{}, {"beam": 8}])
def test_files_get_their_transcripts(recogniser, tones, settings):
    paths, texts = rows_of(tones / "test.csv")
    assert recogniser.transcribe(paths, **settings) == texts


def test_a_short_clip_is_the_same_beside_a_long_one(recogniser, audio):
    alone, (beside, _) = (
        recogniser.log_probs(audio[:9000]),
        recogniser.log_probs([audio[:9000], audio]),
    )
    np.testing.assert_allclose(beside, alone, atol=1e-4)


def test_words_lie_where_they_were_sung(recogniser, audio):
    words = recogniser.transcribe(audio).words
    assert [word.word for word in words] == TEXT.split()
    for word, place in zip(words, (0, 3, 5, 8, 11), strict=True):
        sung = 0.1 + LETTER_SECONDS * np.array([place, place + len(word.word)])
        np.testing.assert_allclose([word.start, word.end], sung, atol=0.21)


@pytest.mark.parametrize("settings", [{}, {"beam": 4}])
def test_a_long_recording_is_read_in_windows(recogniser, settings):
    text = " ".join(["AB C"] * 12)
    found = recogniser.transcribe(
        sing(text, np.random.default_rng(0)), window_seconds=2.5, **settings
    )
    assert found == text and found.words[-1].start == pytest.approx(11.7, abs=0.2)


def test_a_stream_gives_the_chunked_transcript_early(recogniser, audio):
    stream = recogniser.stream()
    parts = [stream.push(piece) for piece in np.array_split(audio, 23)]
    offline = recogniser.transcribe(audio, chunk_size=8, left_chunks=16)
    assert "".join(parts[:12]).startswith("AB")
    assert "".join([*parts, stream.finish()]) == stream.transcript == offline == TEXT
    assert stream.transcript.words == offline.words


def test_later_audio_leaves_earlier_chunks_alone(recogniser, audio):
    changed = np.concatenate([audio[:32000], 4 * audio[32000:][::-1]])
    first, second = recogniser.log_probs([audio, changed], chunk_size=8, left_chunks=16)
    np.testing.assert_array_equal(first[:48], second[:48])
    assert np.abs(first[48:] - second[48:]).max() > 0.1


@given(st.lists(st.lists(st.integers(0, 5), max_size=5), max_size=8))
def test_streamed_text_is_the_whole_text_however_it_is_cut(blocks):
    class Scores:
        delay = 0

        def push(self, best):
            return np.eye(6)[best]

        def finish(self):
            return np.zeros((0, 6))

    tokenizer = Characters(["_", " ", "a", " b", "c ", "é"])
    stream = TextStream(Scores(), tokenizer, 0.04)
    text = "".join([*map(stream.push, blocks), stream.finish()])
    assert text == tokenizer.decode(greedy([token for block in blocks for token in block]).tokens)


def test_subtitles_break_at_pauses_and_never_overlap():
    frames = [90_000, 90_001, 90_002, 90_003, 90_040]
    hypothesis = Hypothesis([2, 1, 2, 1, 2], frames, frames, 0)
    transcript = Transcript.of([hypothesis], Characters("_ a"), frame_seconds=0.04, seconds=4e3)
    assert transcript.to_srt() == (
        "1\n01:00:00,000 --> 01:00:00,620\na a\n\n2\n01:00:01,600 --> 01:00:02,140\na\n\n"
    )


def test_the_command_prints_in_order_and_names_a_bad_file(transcribe, tones, tmp_path, capsys):
    paths, texts = rows_of(tones / "test.csv")
    (bad := tmp_path / "bad.flac").write_bytes(paths[0].read_bytes()[:9000])
    with pytest.raises(SystemExit, match="1"):
        transcribe(bad, *paths)
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"{path}\t{text}" for path, text in zip(paths, texts, strict=True)]
    assert "bad.flac" in err and "1 of 8 inputs" in err


def test_json_lists_times_and_alternatives(transcribe, tones):
    [path, *_], [text, *_] = rows_of(tones / "test.csv")
    found = json.loads(transcribe(path, "--format=json", "--beam=50", "--nbest=2"))
    assert found["text"] == text == " ".join(word["word"] for word in found["words"])
    assert found["alternatives"][0]["text"] == text and found["path"] == str(path)


def test_files_are_written_but_not_over_a_reference(transcribe, tones, tmp_path):
    transcribe(tones / "test.csv", "--format=srt", "--out", tmp_path)
    assert (tmp_path / "test3.srt").read_text().split("\n")[2] == rows_of(tones / "test.csv")[1][3]
    (tmp_path / "test3.txt").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        transcribe(tones / "test.csv", "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*.txt")] == ["mine"]


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "raw"])
def test_standard_input_is_read_whole_or_streamed(transcribe, audio, kind):
    flags = ["--raw=16000"] * (kind == "raw")
    piped = (audio * 2**15).astype("<i2").tobytes() if flags else encoded(audio, kind)
    for more in ([], ["--stream"]):
        assert transcribe("-", *flags, *more, piped=piped) == f"-\t{TEXT}\n"


def test_samples_without_a_header_are_not_guessed_at(audio):
    raw = io.BufferedReader(io.BytesIO((audio * 2**15).astype("<i2").tobytes()))
    with pytest.raises(UserError, match="--raw RATE"):
        list(read_encoded(raw, None).pieces)


@pytest.mark.slow
def test_words_are_printed_while_the_pipe_is_open(ctc_run, audio):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("transcribe", ctc_run, "-", "--stream"), **pipes) as process:
        # A command that waited for the end would be killed, and print nothing.
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        wave = encoded(audio, "WAV")
        process.stdin.write(wave[:70_000])
        process.stdin.flush()
        early = process.stdout.read(6)
        process.stdin.write(wave[70_000:])
        process.stdin.close()
        rest = process.stdout.read()
        watchdog.cancel()
    assert (early, rest) == (b"-\tAB C", b" BA CB A\n")


def test_an_ngram_model_can_be_given(recogniser, audio, tmp_path):
    pytest.importorskip("kenlm")
    from benchmarks.ctc_beam import write_arpa

    write_arpa([TEXT, "AB C A"], arpa := tmp_path / "words.arpa")
    low, high = (
        recogniser.transcribe(audio, ngram=str(arpa), word_bonus=bonus, nbest=2)
        for bonus in (0.0, 1.0)
    )
    assert low == high == TEXT
    assert high.alternatives[0].score - low.alternatives[0].score == pytest.approx(5, abs=0.1)


def test_mistakes_are_named(recogniser, tiny_run, ctc_run, audio, tmp_path, capsys):
    with pytest.raises(UserError, match="no setting beem"):
        recogniser.transcribe(audio, beem=3)
    with pytest.raises(UserError, match="cannot transcribe"):
        bestrq_jax.load(tiny_run).require("transcribe", "ctc")
    run = shutil.copytree(ctc_run, tmp_path / "run")
    config = (run / "config.json").read_text()
    (run / "config.json").write_text(config.replace('"floor": "fixed"', '"floor": "peak"'))
    with pytest.raises(UserError, match=r"(?s)cannot stream.*configs/ctc\.py:streaming"):
        bestrq_jax.load(run).stream()


@pytest.mark.parametrize("target", ["a_count", pytest.param("Text", marks=pytest.mark.slow)])
def test_a_probe_finds_what_a_trained_encoder_knows(recogniser, tones, target):
    data = (tones / "train.csv", tones / "test.csv")
    found = probe(recogniser.saved, *data, target, steps=150)
    assert found["pretrained"] <= 0.3 and found["utterances"] == 7
    assert 0 <= found["random"] <= 1 and 0 <= found["filterbank"] <= 1
    assert sum(found["layer_weights"]) == pytest.approx(1, abs=0.01)
