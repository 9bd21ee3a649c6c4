import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.audio.reading import BadAudio, read_audio
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.selection import fit_durations, hold_out
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from tests.audio.sounds import tones, write


@pytest.fixture
def audio(tmp_path):
    for number in range(5):
        write(tmp_path / f"audio/{number}.wav", tones(1 + number, seed=number))
    (tmp_path / "audio/m.csv").write_text("wav,wrd\n$data_root/0.wav,YES\n$data_root/1.wav,\n")
    return tmp_path / "audio"


def frozen(source):
    path = source.parent / "list.arrow"
    load_corpus(str(source)).save(path)
    return path


@pytest.mark.parametrize("rows", [slice(None), [7, 1], []])
def test_a_saved_corpus_opens_as_it_was(audio, tmp_path, rows):
    (audio / "bad.wav").touch()
    sources = f"{audio},{audio}/m.csv"
    corpus, _ = fit_durations(load_corpus(sources), min_seconds=0, max_seconds=3, split_long=True)
    corpus = corpus.take(np.arange(len(corpus))[rows])
    corpus.save(tmp_path / "list.arrow")
    opened = Corpus.open(tmp_path / "list.arrow", sources)
    assert list(opened) == list(corpus)
    assert opened.source.tolist() == corpus.source.tolist()
    assert opened.left_out == [(audio / "bad.wav", "is empty")]


def test_opening_does_not_scan_again(audio):
    saved = frozen(audio)
    (audio / "0.wav").rename(audio / "new.wav")
    corpus = Corpus.open(saved, str(audio))
    assert [row.id for row in corpus] == list("01234")
    with pytest.raises(BadAudio, match=r"0\.wav: does not exist"):
        corpus[0].read()


@pytest.mark.parametrize("name", ["", "m.csv"])
def test_a_staged_copy_is_read_where_it_is_now(audio, tmp_path, name):
    saved = frozen(audio / name)
    staged = shutil.copytree(audio, tmp_path / "staged")
    assert Corpus.open(saved, str(staged / name))[1].path == staged / "1.wav"


@pytest.mark.parametrize("name", ["", "m.csv"])
def test_other_audio_of_the_same_names_is_refused(audio, tmp_path, name):
    saved = frozen(audio / name)
    other = shutil.copytree(audio, tmp_path / "other")
    write(other / "1.wav", tones(2, seed=99))
    with pytest.raises(UserError, match=f"from {audio}.* now {other}"):
        Corpus.open(saved, str(other / name))


def test_another_root_or_list_of_sources_is_refused(audio, tmp_path):
    saved = frozen(audio / "m.csv")
    with pytest.raises(UserError, match="is missing or differs"):
        Corpus.open(saved, f"{audio}/m.csv", root=str(tmp_path))
    with pytest.raises(UserError, match="another list"):
        Corpus.open(saved, f"{audio}/m.csv,{audio}")


def test_a_manifest_may_be_touched_but_not_changed(audio):
    manifest = audio / "m.csv"
    saved = frozen(manifest)
    manifest.write_text(manifest.read_text())
    assert len(Corpus.open(saved, str(manifest))) == 2
    manifest.write_text(manifest.read_text().replace("YES", "NO"))
    with pytest.raises(UserError, match="content has changed"):
        Corpus.open(saved, str(manifest))


def test_a_damaged_list_is_named(audio):
    saved = frozen(audio)
    saved.write_bytes(saved.read_bytes()[:500])
    with pytest.raises(UserError, match=r"list\.arrow is not a readable list"):
        Corpus.open(saved, str(audio))


def test_bounds_are_inclusive_and_what_they_drop_is_counted(audio):
    corpus = load_corpus(str(audio))
    kept, report = fit_durations(corpus, min_seconds=2, max_seconds=4, split_long=False)
    assert [row.id for row in kept] == ["1", "2", "3"]
    assert (report.too_short, report.too_short_seconds) == (1, 1)
    assert (report.too_long, report.too_long_seconds, report.split) == (1, 5, 0)


@pytest.mark.parametrize("name", ["talk.flac", "talk.mp3"])
def test_windows_hold_all_of_a_long_file(tmp_path, name):
    path = write(tmp_path / name, 20.003, 22050)
    corpus = load_corpus(str(path))
    windows, report = fit_durations(corpus, min_seconds=2, max_seconds=6, split_long=True)
    assert [row.window for row in windows] == [0, 1, 2, 3]
    assert (report.split, report.windows, report.too_long) == (1, 4, 0)
    joined = np.concatenate([row.read() for row in windows])
    np.testing.assert_allclose(joined, read_audio(path), atol=1e-5)


@pytest.fixture(scope="module")
def of_lengths(tmp_path_factory):
    """Makes a corpus of files with given lengths, which are never read."""
    one = load_corpus(str(write(tmp_path_factory.mktemp("audio") / "a.wav")))

    def make(samples):
        rows = one.take(np.zeros(len(samples), int))
        return replace(rows, entry=np.arange(len(samples)), samples=np.array(samples))

    return make


@settings(max_examples=60, deadline=None, derandomize=True)
@given(lengths=st.lists(st.integers(1, 3600 * 16000), min_size=2, max_size=30))
def test_splitting_and_holding_out_lose_and_repeat_nothing(of_lengths, lengths):
    corpus, _ = fit_durations(of_lengths(lengths), min_seconds=0, max_seconds=60, split_long=True)
    assert corpus.samples.max() <= 60 * 16000
    train, valid = hold_out(corpus)
    assert len(train) and len(valid) and valid.seconds <= 7200
    reached = [0] * len(lengths)
    for entry, start, samples in sorted(
        row
        for part in (train, valid)
        for row in zip(part.entry, part.start, part.samples, strict=True)
    ):
        assert start == reached[entry]
        reached[entry] += samples
    assert reached == lengths


@pytest.mark.parametrize(("files", "seconds"), [(1000, 500), (100_000, 7200)])
def test_a_twentieth_up_to_two_hours_is_held_out_from_all_over(of_lengths, files, seconds):
    _, valid = hold_out(of_lengths([160_000] * files))
    assert 0.98 * seconds <= valid.seconds <= seconds
    assert set(valid.entry * 10 // files) == set(range(10))


@pytest.mark.parametrize(("files", "shared"), [(1, 1), (4, 0), (50, 0)])
def test_a_files_windows_stay_on_one_side_if_they_can(of_lengths, files, shared):
    corpus = of_lengths([1800 * 16000] * files)
    train, valid = hold_out(
        fit_durations(corpus, min_seconds=2, max_seconds=60, split_long=True)[0]
    )
    assert len(set(train.entry) & set(valid.entry)) == shared


def test_one_short_clip_among_long_files_is_not_all_that_is_held_out(of_lengths):
    corpus = of_lengths([48000] + [1800 * 16000] * 3)
    corpus, _ = fit_durations(corpus, min_seconds=2, max_seconds=60, split_long=True)
    assert hold_out(corpus)[1].seconds == pytest.approx(270, rel=0.15)


def test_one_row_is_too_few_to_hold_out(of_lengths):
    with pytest.raises(UserError, match=r"data\.valid"):
        hold_out(of_lengths([16000]))
