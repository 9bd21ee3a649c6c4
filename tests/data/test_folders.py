import os
from pathlib import Path

import pytest
import soundfile

import bestrq_jax.data
from bestrq_jax.data import measuring, probing
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from tests.audio.sounds import halve, with_nan, write


def test_audio_is_found_in_any_case_and_in_a_stable_order(tmp_path):
    for name in ("d.mp3", "b.WAV", "sub/e.ogg", "a.wav", "c.FLAC", "._a.wav", ".git/f.wav"):
        write(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not audio")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    corpus = load_corpus(str(tmp_path))
    assert [row.id for row in corpus] == list("abcde")
    # Some versions of FFmpeg's encoder declare a part of their padding as audio.
    declared = soundfile.info(tmp_path / "d.mp3").frames
    assert corpus.samples.tolist() == [16000, 16000, 16000, declared, 16000]
    assert corpus.left_out == []


def test_files_of_one_name_are_two_utterances(tmp_path):
    write(tmp_path / "a/s1/ep1/001.flac", 1)
    write(tmp_path / "b/s1/ep1/001.flac", 2)
    found = {row.id: len(row.read()) for row in load_corpus(str(tmp_path))}
    assert found == {"a/s1/ep1/001.flac": 16000, "b/s1/ep1/001.flac": 32000}


def test_bad_files_are_named_and_the_rest_is_kept(tmp_path, capsys):
    write(tmp_path / "good.flac")
    halve(write(tmp_path / "half.flac"))
    with_nan(tmp_path / "nan.wav")
    (tmp_path / "empty.wav").touch()
    (tmp_path / "link.wav").symlink_to("nowhere")
    corpus = load_corpus(str(tmp_path))
    bad = ["empty.wav", "half.flac", "link.wav", "nan.wav"]
    assert [row.id for row in corpus] == ["good"]
    assert [path.name for path, _ in corpus.left_out] == bad
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in bad)


def test_librispeech_gives_speakers_and_transcripts(tmp_path):
    write(tmp_path / "19/198/19-198-0001.flac")
    (tmp_path / "19/198/19-198.trans.txt").write_text("19-198-0001 IT'S A START\n")
    write(tmp_path / "diary/2024-01-15.flac")
    labels = [row.labels for row in load_corpus(str(tmp_path))]
    assert labels == [{"spk_id": "19", "wrd": "IT'S A START"}, {}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_transcripts_in_another_encoding_are_refused_by_name(tmp_path, encoding):
    write(tmp_path / "198/19-198-0001.flac")
    (tmp_path / "198/19-198.trans.txt").write_text("19-198-0001 CAFÉ\n", encoding)
    with pytest.raises(UserError, match=r"19-198.trans.txt is not UTF-8"):
        load_corpus(str(tmp_path))


def test_several_sources_keep_their_rows_apart(tmp_path):
    write(tmp_path / "calls, 2024/a.wav")
    write(tmp_path / "b.wav")
    (tmp_path / "m.csv").write_text("wav,mood\nb.wav,calm\nb.wav,cross\n")
    corpus = load_corpus(f"{tmp_path}/calls, 2024, {tmp_path}/m.csv,{tmp_path}/b.wav")
    assert corpus.source.tolist() == [0, 1, 1, 2]
    assert [row.labels.get("mood") for row in corpus] == [None, "calm", "cross", None]
    assert all(len(row.read()) == 16000 for row in corpus)


def test_splits_choose_subfolders(tmp_path):
    for name in ("small_vad/a.flac", "medium_vad/b.flac", "small/c.flac"):
        write(tmp_path / name)
    corpus = load_corpus(str(tmp_path), splits="small_vad, medium_vad")
    assert {row.id for row in corpus} == {"a", "b"}
    with pytest.raises(UserError, match=r'"large_vad", but .* only medium_vad, small, small_vad'):
        load_corpus(str(tmp_path), splits="large_vad")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("", "empty name"),
        ("good,", "empty name"),
        ("good,typo", "typo does not exist"),
        ("good,./good", "named twice"),
        ("empty", "holds no audio files"),
        ("bad", "None of the audio"),
        ("bad/list.xlsx", "CSV UTF-8"),
    ],
)
def test_a_wrong_source_is_explained(tmp_path, monkeypatch, sources, message):
    monkeypatch.chdir(tmp_path)
    write(Path("good/a.wav"))
    halve(write(Path("bad/a.wav")))
    Path("bad/list.xlsx").touch()
    Path("empty").mkdir()
    with pytest.raises(UserError, match=message):
        load_corpus(sources)


@pytest.fixture
def probed(monkeypatch):
    """The names of the files that scans open."""
    names, probe = [], probing.probe
    monkeypatch.setattr(
        probing, "probe", lambda path: names.append(os.path.split(path)[1]) or probe(path)
    )
    return names


def test_a_second_scan_opens_only_what_has_changed(tmp_path, probed):
    audio, cache = tmp_path / "audio", tmp_path / "cache"
    for name in ("changed", "removed", "same"):
        write(audio / f"{name}.wav")
    load_corpus(str(audio), cache=cache)
    probed.clear()
    (audio / "removed.wav").unlink()
    write(audio / "changed.wav", 2)
    write(audio / "added.wav", 3)
    seconds = {row.id: row.samples / 16000 for row in load_corpus(str(audio), cache=cache)}
    assert seconds == {"added": 3, "changed": 2, "same": 1}
    assert sorted(probed) == ["added.wav", "changed.wav"]


def test_an_interrupted_scan_carries_on(tmp_path, probed, monkeypatch):
    for number in range(6):
        write(tmp_path / f"audio/{number}.wav")
    probe = probing.probe

    def interrupt_at_four(path):
        if path.endswith("4.wav"):
            raise KeyboardInterrupt
        return probe(path)

    monkeypatch.setattr(probing, "probe", interrupt_at_four)
    with pytest.raises(KeyboardInterrupt):
        load_corpus(f"{tmp_path}/audio", cache=tmp_path / "cache")
    monkeypatch.setattr(probing, "probe", probe)
    probed.clear()
    assert len(load_corpus(f"{tmp_path}/audio", cache=tmp_path / "cache")) == 6
    assert sorted(probed) == ["4.wav", "5.wav"]


def test_worker_processes_find_what_threads_find(tmp_path, monkeypatch):
    for number in range(1, 5):
        write(tmp_path / f"{number}.flac", number)
    halve(tmp_path / "3.flac")
    expected = load_corpus(str(tmp_path))
    monkeypatch.setattr(measuring, "_FILES_FOR_PROCESSES", 1)
    found = load_corpus(str(tmp_path))
    assert (list(found), found.left_out) == (list(expected), expected.left_out)


def test_the_sample_corpus_is_as_its_readme_says():
    sample = Path(bestrq_jax.data.__file__).with_name("sample")
    speech = load_corpus(str(sample / "speech.csv"))
    assert len(speech) == 78
    assert all(2.2 <= len(row.read()) / 16000 <= 4 and row.labels["wrd"] for row in speech)
    assert len({row.labels["spk_id"] for row in speech}) == 3
    assert len(load_corpus(str(sample / "noise"))) == 5
