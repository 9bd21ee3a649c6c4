import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from bestrq_jax import UserError
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.data.origin import Origin
from bestrq_jax.inference.names import Named, output_names
from bestrq_jax.inference.npy import write_npy
from tests.support import bestrq


@pytest.fixture
def write(tmp_path, sound):
    """Writes a different clip each time."""
    seeds = iter(range(100))

    def write(name, samples=20000):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, sound(samples, next(seeds)), 16000)
        return path

    return write


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_bad_files_are_named_the_rest_is_done_and_the_status_says_so(
    encoder, tiny_run, write, tmp_path
):
    good, damaged = write("in/s1/ep1/001.flac"), write("in/damaged.flac")
    content = bytearray(damaged.read_bytes())
    content[5000:9000] = bytes(4000)
    damaged.write_bytes(content)
    (tmp_path / "in" / "empty.wav").touch()
    result = bestrq("embed", tiny_run, "in", "gone.wav", "--out", "out", status=1, cwd=tmp_path)
    assert all(name in result.stderr for name in ("damaged.flac", "empty.wav", "gone.wav"))
    assert "3 of 4 inputs" in result.stderr and "Traceback" not in result.stderr
    assert files_in(tmp_path / "out") == ["s1/ep1/001.npy"]
    frames = np.load(tmp_path / "out/s1/ep1/001.npy")
    np.testing.assert_allclose(frames, encoder.embed(good), atol=1e-5)


def test_the_command_passes_its_options_on(causal, streaming_run, sound, tmp_path):
    audio = np.stack([sound(20000, 1), sound(20000, 2)], axis=1)
    soundfile.write(tmp_path / "call.wav", audio, 16000, "FLOAT")
    options = ["--layer=all", "--chunk-size=7", "--left-chunks=3", "--channel=1"]
    result = bestrq("embed", streaming_run, tmp_path / "call.wav", "--out", tmp_path, *options)
    expected = causal.embed(audio[:, 1], layer="all", chunk_size=7, left_chunks=3)
    np.testing.assert_allclose(np.load(tmp_path / "call.npy"), expected, atol=1e-5)
    assert result.stderr == "" and "1 file" in result.stdout


def test_help_imports_no_jax():
    words = [sys.executable, "-X", "importtime", "-m", "bestrq_jax", "embed", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--chunk-size" in result.stdout and " jax" not in result.stderr


@pytest.mark.parametrize(
    ("files", "sources", "outputs"),
    [
        (["a/x.wav", "b/y.1.wav"], ["a/x.wav", "b/y.1.wav"], ["x", "y.1"]),
        (["a/x.wav", "b/x.wav"], ["a/x.wav", "b/x.wav"], ["a/x", "b/x"]),
        (["a/s/1.wav", "b/s/1.wav"], ["a", "b"], ["a/s/1", "b/s/1"]),
        (["a/x.flac", "a/x.wav"], ["a"], ["x.flac", "x.wav"]),
    ],
)
def test_no_two_inputs_overwrite_each_other(encoder, write, tmp_path, files, sources, outputs):
    paths = [write(name) for name in files]
    written = encoder.embed_to_folder([tmp_path / name for name in sources], tmp_path / "out")
    assert written.files == [tmp_path / "out" / f"{name}.npy" for name in outputs]
    for path, output in zip(paths, written.files, strict=True):
        np.testing.assert_allclose(np.load(output), encoder.embed(path), atol=1e-5)


def test_a_manifests_segments_go_by_their_ids_and_stay_in_the_folder(encoder, write, tmp_path):
    audio, _ = soundfile.read(write("x.wav"))
    rows = f"ID,wav,start,end\n../up,x.wav,0,1\n{tmp_path}/abs,x.wav,0.25,1.25\n"
    (tmp_path / "list.csv").write_text(rows)
    written = encoder.embed_to_folder(tmp_path / "list.csv", tmp_path / "out")
    assert len(files_in(tmp_path / "out")) == 2 == len(list(tmp_path.rglob("*.npy")))
    np.testing.assert_allclose(np.load(written.files[1]), encoder.embed(audio[4000:]), atol=1e-5)


_PARTS = ["..", ".", "/", "\\", "a", "A", "~2", ".npy", "\0", "é", "e\u0301", "é" * 200]


@given(st.lists(st.lists(st.sampled_from(_PARTS), max_size=4).map("".join), max_size=30))
def test_any_ids_become_distinct_names_inside_the_folder(tmp_path_factory, ids):
    out = tmp_path_factory.getbasetemp() / "names"
    origin = Origin("manifest", out / "list.csv")
    names = output_names([Named(origin, Utterance(id, out / "x.wav", 1)) for id in ids])
    paths = [(out / f"{name}.npy").resolve() for name in names]
    assert len({str(path).lower() for path in paths}) == len(ids)
    assert not {parent for path in paths for parent in path.parents} & set(paths)
    for path in paths:
        assert max(len(part.encode()) for part in path.relative_to(out.resolve()).parts) <= 255


def test_a_failure_leaves_the_old_file_and_no_part_of_the_new(tmp_path):
    def blocks():
        yield np.ones((2, 4))
        raise UserError("the rest is damaged")

    np.save(tmp_path / "x.npy", [1, 2])
    with pytest.raises(UserError):
        write_npy(tmp_path / "x.npy", (5, 4), blocks())
    assert files_in(tmp_path) == ["x.npy"] and np.load(tmp_path / "x.npy").tolist() == [1, 2]


def test_a_long_file_is_written_without_being_in_memory(encoder, write, tmp_path):
    path = write("long.wav", 150 * 16000)
    options = {"layer": "all", "window_seconds": 1.2, "batch_seconds": 1}
    expected = encoder.embed(path, **options)
    tracemalloc.start()
    [output] = encoder.embed_to_folder(path, tmp_path / "out", **options).files
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 16000 * 4 / 4
    np.testing.assert_array_equal(np.load(output), expected)
