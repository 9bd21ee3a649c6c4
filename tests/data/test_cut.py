import json

import numpy as np
import pytest
import soundfile

from bestrq_jax.cli import main
from bestrq_jax.data import pieces
from bestrq_jax.data.cutting import cut
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from tests.audio.sounds import halve, tones, write

# 4.56 * 16000 is 72959.99..., and the third span is longer than the target.
SPANS = [[0.08, 4.56], [5.04, 9.52], [10.0, 35.2], [36.0, 37.04], [38.0, 40.0]]


def libri_light(path, spans=SPANS, speaker="100", seed=0):
    """Writes a recording and its JSON, and returns its 16-bit samples."""
    audio = np.random.default_rng(seed).integers(-(2**15), 2**15, 40 * 16000, np.int16)
    write(path, audio)
    about = {"speaker": speaker, "book_meta": {"id": "7"}, "snr": np.nan, "voice_activity": spans}
    path.with_suffix(".json").write_text(json.dumps(about))
    return audio


def contents(folder):
    paths = sorted(folder.rglob("*.flac"))
    return {str(p.relative_to(folder)): soundfile.read(p, dtype="int16")[0] for p in paths}


def test_pieces_hold_exactly_the_voiced_samples_in_libri_lights_layout(tmp_path, capsys):
    audio = libri_light(tmp_path / "small/100/sea_tales/ch1.flac")
    main(["cut", f"{tmp_path}/small", "--out", f"{tmp_path}/small_vad", "--target-seconds", "10"])
    expected = {
        "100/7/ch1_0000.flac": np.r_[audio[1280:72960], audio[80640:152320]],
        "100/7/ch1_0001.flac": audio[160000:563200],
        "100/7/ch1_0002.flac": np.r_[audio[576000:592640], audio[608000:]],
    }
    np.testing.assert_equal(contents(tmp_path / "small_vad"), expected)
    assert "3 pieces" in capsys.readouterr().out
    assert len(load_corpus(str(tmp_path), splits="small_vad")) == 3


def test_an_interrupted_cut_leaves_whole_pieces_and_carries_on(tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        libri_light(tmp_path / f"in/{name}.flac", seed=seed)
    cut(tmp_path / "in", tmp_path / "whole")
    write_flac, calls = pieces.write_flac, []

    def interrupt_the_fifth(path, blocks):
        write_flac(path, blocks)
        calls.append(path)
        if len(calls) == 5:
            halve(path)
            raise KeyboardInterrupt

    monkeypatch.setattr(pieces, "write_flac", interrupt_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        cut(tmp_path / "in", tmp_path / "out", workers=1)
    assert len(contents(tmp_path / "out")) == 4
    assert cut(tmp_path / "in", tmp_path / "out").already_done == 1
    np.testing.assert_equal(contents(tmp_path / "out"), contents(tmp_path / "whole"))


def test_cutting_again_follows_changes_and_leaves_no_stale_piece(tmp_path):
    out = tmp_path / "in/pieces"
    libri_light(tmp_path / "in/a.flac")
    cut(tmp_path / "in", out)
    (out / "100/7/a_0001.flac").unlink()
    assert cut(tmp_path / "in", out).pieces == len(contents(out)) == 3
    libri_light(tmp_path / "in/a.flac", spans=[[0, 1]])
    assert cut(tmp_path / "in", out).pieces == len(contents(out)) == 1
    with pytest.raises(UserError, match="--target-seconds 20, not --target-seconds 30"):
        cut(tmp_path / "in", out, target_seconds=30)


def test_recordings_of_one_name_never_overwrite_each_other(tmp_path):
    own = write(tmp_path / "out/100/7/a_0000.flac").read_bytes()
    for seed, folder in enumerate(["x", "y"]):
        libri_light(tmp_path / folder / "a.flac", spans=[[0, 1]], seed=seed)
        cut(tmp_path / folder, tmp_path / "out")
    (tmp_path / "y").rename(tmp_path / "moved")
    assert cut(tmp_path / "moved", tmp_path / "out").already_done == 1
    assert list(contents(tmp_path / "out")) == [f"100/7/a{n}_0000.flac" for n in ("-2", "-3", "")]
    assert (tmp_path / "out/100/7/a_0000.flac").read_bytes() == own


def test_a_speakers_name_cannot_lead_out_of_the_folder(tmp_path):
    libri_light(tmp_path / "in/a.flac", spans=[[0, 1]], speaker="../escaped")
    cut(tmp_path / "in", tmp_path / "out")
    assert list(contents(tmp_path)) == ["in/a.flac", "out/a_0000.flac"]


def test_a_bad_recording_is_named_and_leaves_no_pieces(tmp_path):
    folder = tmp_path / "in"
    for name in ("damaged", "good", "half", "json"):
        libri_light(folder / f"{name}.flac")
    with (folder / "damaged.flac").open("r+b") as file:
        file.seek(-50_000, 2)
        file.write(bytes(100))
    halve(folder / "half.flac")
    halve(folder / "json.json")
    libri_light(folder / "late.flac", spans=[[39, 41]])
    report = cut(folder, tmp_path / "out")
    assert [path.stem for path, _ in report.left_out] == ["damaged", "half", "json", "late"]
    assert all("good" in name for name in contents(tmp_path / "out"))


@pytest.mark.parametrize("background", [0, 1e-4])
def test_without_json_pauses_go_and_quiet_speech_stays(tmp_path, background):
    pause = np.zeros(3 * 16000)
    audio = np.r_[pause, tones(4), pause, tones(3) / 50, pause]
    audio += background * np.random.default_rng(0).standard_normal(len(audio))
    write(tmp_path / "in/show/talk.wav", audio)
    cut(tmp_path / "in", tmp_path / "out", target_seconds=5)
    seconds = {name: len(piece) / 16000 for name, piece in contents(tmp_path / "out").items()}
    assert seconds == pytest.approx({"show/talk_0000.flac": 4.32, "show/talk_0001.flac": 3.32})


def test_speech_without_pauses_is_divided_where_it_is_quietest(tmp_path):
    audio = tones(15.005)
    audio[7 * 16000 : 7 * 16000 + 1600] = 0
    path = write(tmp_path / "talk.flac", audio)
    cut(path, tmp_path / "out", target_seconds=10)
    first, second = contents(tmp_path / "out").values()
    assert 7 <= len(first) / 16000 <= 7.1
    np.testing.assert_array_equal(np.r_[first, second], soundfile.read(path, dtype="int16")[0])
