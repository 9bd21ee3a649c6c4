import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.audio.reading import BadAudio, read_audio
from bestrq_jax.data.sheets import read_csv, write_csv
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from tests.audio.sounds import write

CLEAN = "ID,duration,wav,wrd\n007,1.5,audio/a.wav,ÇA VA\n1e3,2.25,audio/b.flac,NO\n"
ROWS = [("007", "a.wav", 24000, {"wrd": "ÇA VA"}), ("1e3", "b.flac", 36000, {"wrd": "NO"})]
NEMO = [
    {"id": "007", "audio_filepath": "audio/a.wav", "duration": 1.5, "text": "ÇA VA"},
    {"id": "1e3", "audio_filepath": "audio/b.flac", "text": "NO"},
]
SPEECHBRAIN = {
    "007": {"wav": "{data_root}/audio/a.wav", "length": 1.5, "words": "ÇA VA"},
    "1e3": {"wav": "{data_root}/audio/b.flac", "length": 2.25, "words": "NO"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write(folder / "audio/a.wav", 1.5)
    write(folder / "audio/b.flac", 2.25, 8000)
    return folder


def load(folder, text, name="m.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_corpus(str(folder / name), **options)


def rows(corpus):
    return [(row.id, row.path.name, len(row.read()), row.labels) for row in corpus]


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace("1.5", "1,5").replace("2.25", "2,25"),
    "quoted decimal comma": CLEAN.replace("1.5", '"1,5"'),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "upper-case header": CLEAN.replace("duration,wav,wrd", "DURATION,WAV,WRD"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": 'sep=,\n"My files, 2024",,,\n\n' + CLEAN,
    "spaces": CLEAN.replace(",", ", ").replace("NO", '"NO"'),
    "spare column": CLEAN.replace("\n", ",\n"),
    "no final newline": CLEAN.rstrip(),
    "backslashes": CLEAN.replace("/", "\\"),
    "data root": CLEAN.replace("audio/", "$data_root/audio/"),
    "no durations": CLEAN.replace("duration,", "").replace("1.5,", "").replace("2.25,", ""),
    "one duration empty": CLEAN.replace("1.5", ""),
    "whole seconds": CLEAN.replace("1.5", "2").replace("2.25", "2"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_gives_the_clean_result_however_it_was_saved(folder, form):
    assert rows(load(folder, SAVED_AS[form])) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", json.dumps(SPEECHBRAIN)),
        ("m.json", "\ufeff" + json.dumps(SPEECHBRAIN, indent=2)),
        ("m.json", json.dumps(NEMO, indent=2)),
        ("m.json", "\n".join(map(json.dumps, NEMO))),
        ("m.jsonl", json.dumps(NEMO)),
        ("m.jsonl", "\r\n\r\n".join(map(json.dumps, NEMO))),
    ],
)
def test_json_gives_what_csv_gives(folder, name, text):
    assert rows(load(folder, text, name)) == ROWS


def test_data_root_can_be_elsewhere(folder, tmp_path):
    with pytest.raises(UserError, match=r"line 2: .*a\.wav does not exist.*data\.root"):
        load(tmp_path, SAVED_AS["data root"])
    assert rows(load(tmp_path, SAVED_AS["data root"], root=str(folder))) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("ÇA", '"ÇA'), "line 2: a quote is not closed"),
        (CLEAN.replace("NO", '"NO'), "line 3: a quote is not closed"),
        (CLEAN.replace("ÇA", '"ÇA').replace("NO", 'NO"'), "line 2: a quote is not closed"),
        (CLEAN.replace(",NO", ""), "line 3: 3 cells, but the header has 4"),
        (CLEAN.replace("1.5", "1,5"), "line 2: 5 cells"),
        (CLEAN.replace("2.25", "nan"), 'line 3: duration "nan"'),
        ("Title\n" + CLEAN.replace("\n1e3,2.25", "\n\n,,,\n1e3,-2"), 'line 6: duration "-2"'),
        (CLEAN.replace("b.flac", "b.flac\0"), "line 3: wav holds a NUL"),
        (CLEAN.replace("audio/b.flac", ""), "line 3: wav is empty"),
        (CLEAN.replace("1.5", "1500").replace("2.25", "2250"), "line 2: .* in seconds"),
        (CLEAN.replace("audio/", "$corpus/"), r"only variable .* \$data_root"),
        (CLEAN.replace("wrd", "WAV"), "two columns are named wav"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "lists no utterances"),
        ("", "no header"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("wav,start,stop\naudio/a.wav,0.5,1.0\n", "line 2: .* name the columns start and end"),
        ("wav,start,stop\naudio/a.wav,0,1\n", "line 2: .* name the columns start and end"),
        ("wav,start,end\naudio/a.wav,1,0.5\n", "line 2: .* not after the start"),
    ],
)
def test_a_faulty_csv_is_refused_with_its_line(folder, text, message):
    with pytest.raises(UserError, match=message):
        load(folder, text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "audio/a.wav"', "line 3: not valid JSON"),
        ('{"audio_filepath": "audio/a.wav", "duration": NaN}', 'line 3: duration "NaN"'),
        ('{"text": "NO"}', "line 3: expected an object"),
    ],
)
def test_faulty_json_is_refused_with_its_line(folder, line, message):
    with pytest.raises(UserError, match=message):
        load(folder, f"{json.dumps(NEMO[0])}\n\n{line}\n", "m.jsonl")


def test_a_repeated_id_loses_no_row(folder):
    assert len(load(folder, json.dumps(SPEECHBRAIN).replace("1e3", "007"), "m.json")) == 2


def test_quoted_cells_keep_their_separators_and_line_breaks(folder):
    text = CLEAN.replace("NO", '"NO, ""NEVER""\nAGAIN"')
    assert load(folder, text)[1].labels["wrd"] == 'NO, "NEVER"\nAGAIN'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", '{"x": {"wav": {"file": "audio/b.flac", "start": 4000, "stop": 12000}}}'),
        ("m.jsonl", '{"audio_filepath": "audio/b.flac", "offset": 0.5, "duration": 1}'),
        ("m.csv", "duration,wav,start,stop\n2.25,audio/b.flac,4000,12000\n"),
        ("m.csv", "wav,start,end\naudio/b.flac,0.5,1.5\n"),
    ],
)
def test_every_spelling_of_a_segment_gives_the_same_samples(folder, name, text):
    [row] = load(folder, text, name)
    np.testing.assert_allclose(row.read(), read_audio(row.path)[8000:24000], atol=1e-6)


def test_a_segment_without_a_stop_runs_to_the_end(folder):
    text = "wav,start,stop\naudio/b.flac,4000,\naudio/b.flac,4000,4000\n"
    assert [len(row.read()) for row in load(folder, text)] == [28000, 28000]


def test_a_segment_past_the_end_is_named(folder):
    corpus = load(folder, "ID,wav,start,stop\nx,audio/a.wav,0,24000\ny,audio/a.wav,0,24001\n")
    assert [row.id for row in corpus] == ["x"]
    assert "segment y" in corpus.left_out[0].reason
    [row] = load(folder, "wav,offset,duration\naudio/a.wav,1,1\n")
    with pytest.raises(BadAudio, match=r"a\.wav: a segment of it runs to 2\.00 s"):
        row.read()


def test_a_wrong_duration_never_crops_a_file(folder):
    with pytest.raises(BadAudio, match=r"b\.flac: is longer"):
        load(folder, CLEAN.replace("2.25", "1.0"))[1].read()


CELLS = st.one_of(
    st.text("'\"=+-@,;.:/%eE017 é", max_size=8).map(str.rstrip),
    st.sampled_from(["007", "1e3", "TRUE", "'TIS", "=1+1", "2024-01-15", '"NO"', ' "NO"']),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(cells=st.lists(CELLS, min_size=1, max_size=8))
def test_written_cells_read_back_unchanged(folder, cells):
    write_csv(folder / "w.csv", ["wav", "wrd"], [("a.wav", cell) for cell in cells])
    assert read_csv(folder / "w.csv").columns["wrd"].to_pylist() == cells


def test_a_manifest_means_what_it_means_to_speechbrain(shared_data):
    dataio = pytest.importorskip("speechbrain.dataio.dataio")
    manifest = shared_data / "an4/valid.csv"
    theirs = dataio.load_data_csv(manifest, {"data_root": str(manifest.parent.resolve())})
    ours = {
        row.id: {"duration": pytest.approx(row.samples / 16000), "wav": str(row.path), **row.labels}
        for row in load_corpus(str(manifest))
    }
    assert theirs == ours
