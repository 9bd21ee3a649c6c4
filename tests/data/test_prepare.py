import csv
import shutil

import pytest

from bestrq_jax.cli import main
from bestrq_jax.data.sources import load_corpus
from tests.audio.sounds import halve, write


def prepare(source, out):
    main(["prepare", str(source), "--out", str(out)])
    with out.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_manifest_lists_what_the_folder_holds_and_names_the_rest(tmp_path, capsys):
    write(tmp_path / "audio/a.wav", 1.5)
    write(tmp_path / "audio/b, c.flac", 2.25, 8000)
    halve(write(tmp_path / "audio/half.flac"))
    rows = prepare(tmp_path / "audio", tmp_path / "m.csv")
    assert rows[0] == {"ID": "a", "duration": "1.5", "wav": "audio/a.wav"}
    assert list(load_corpus(f"{tmp_path}/m.csv")) == list(load_corpus(f"{tmp_path}/audio"))
    summary = capsys.readouterr().out
    assert all(fact in summary for fact in ("2 utterances", "1 at 8000 Hz", "left out: 1"))
    assert "half.flac,is truncated" in (tmp_path / "m.left_out.csv").read_text()

    write(tmp_path / "audio/half.flac")
    assert len(prepare(tmp_path / "audio", tmp_path / "m.csv")) == 3
    assert {path.name for path in tmp_path.glob("m.*")} == {"m.csv"}


def test_a_manifest_moves_with_its_audio(tmp_path):
    write(tmp_path / "old/a.wav")
    prepare(tmp_path / "old", tmp_path / "old/m.csv")
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert len(load_corpus(f"{tmp_path}/new/m.csv")[0].read()) == 16000


def test_cells_stay_text_in_a_spreadsheet_and_read_back_unchanged(tmp_path):
    names = sorted(["=1+1", "-5", "@home", "+49", "007", "1e3", "2024-01-15"])
    for name in names:
        write(tmp_path / f"{name}.wav")
    rows = prepare(tmp_path, tmp_path / "m.csv")
    assert [row["ID"] for row in rows] == [f"'{name}" for name in names]
    assert not any(row["wav"][0] in "=+-@" for row in rows)
    assert list(load_corpus(f"{tmp_path}/m.csv")) == list(load_corpus(str(tmp_path)))


def test_preparing_a_manifest_checks_every_row_and_keeps_segments(tmp_path):
    write(tmp_path / "a.wav", 3)
    (tmp_path / "in.csv").write_text(
        "id;wav;offset;duration;mood\nx;a.wav;0,5;1,5;calm\nx;a.wav;;3;cross\nw;a.wav;;3;\n"
        "gone;b.wav;;3;\nlate;a.wav;2;2;\nstale;a.wav;;1,5;\n"
    )
    prepare(tmp_path / "in.csv", tmp_path / "m.csv")
    rows = [
        (row.id, row.start, row.samples, row.labels) for row in load_corpus(f"{tmp_path}/m.csv")
    ]
    assert rows == [
        ("x", 8000, 24000, {"mood": "calm"}),
        ("x#2", 0, 48000, {"mood": "cross"}),
        ("w", 0, 48000, {}),
    ]
    assert len((tmp_path / "m.left_out.csv").read_text().splitlines()) == 1 + 3


def test_a_users_edits_are_never_lost(tmp_path, capsys):
    write(tmp_path / "a.wav")
    prepare(tmp_path, tmp_path / "m.csv")
    (tmp_path / "m.csv").write_text("wav,mood\na.wav,calm\n")
    with pytest.raises(SystemExit):
        prepare(tmp_path / "m.csv", tmp_path / "m.csv")
    prepare(tmp_path, tmp_path / "m.csv")
    assert (tmp_path / "m.csv.1.bak").read_text() == "wav,mood\na.wav,calm\n"
    assert "m.csv.1.bak" in capsys.readouterr().err
