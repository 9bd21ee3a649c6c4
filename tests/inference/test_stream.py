import gc
import itertools
import json
import shlex
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
import soxr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bestrq_jax
from bestrq_jax import UserError
from bestrq_jax.cli import main

CHUNKS = {"chunk_size": 4, "left_chunks": 2}
CHUNK_SAMPLES = 4 * 640


def streamed(model, audio, sizes, **options):
    stream, parts, done = model.stream(**options), [], 0
    for size in itertools.cycle(sizes):
        if done >= len(audio):
            return np.concatenate([*parts, stream.finish()], axis=-2)
        parts.append(stream.push(audio[done : done + size]))
        done += size


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@settings(max_examples=25)
@given(st.integers(1, 20000), st.lists(st.integers(0, 6000), min_size=1).filter(any))
@example(1, [1])
@example(3 * CHUNK_SAMPLES - 1, [777])
@example(3 * CHUNK_SAMPLES, [CHUNK_SAMPLES])
@example(3 * CHUNK_SAMPLES + 39, [0, 100])
@example(3 * CHUNK_SAMPLES + 40, [10**6])
@example(3 * CHUNK_SAMPLES + 160, [333])
@example(3 * CHUNK_SAMPLES + 320, [333])
@example(3 * CHUNK_SAMPLES + 480, [333])
def test_pieces_of_any_size_give_the_chunked_offline_frames(causal, sound, samples, sizes):
    audio = sound(samples)
    assert_close(streamed(causal, audio, sizes, **CHUNKS), causal.embed(audio, **CHUNKS))


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": 1, "left_chunks": 0}, {"chunk_size": 7, "left_chunks": 3, "layer": "all"}],
)
def test_chunk_size_left_context_and_layer_are_chosen_at_run_time(causal, sound, options):
    audio = sound(19999)
    assert_close(streamed(causal, audio, [1000], **options), causal.embed(audio, **options))


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_stream_resamples_integer_pieces_as_a_whole_clip_is(causal, sound, rate):
    audio = (soxr.resample(sound(19999), 16000, rate) * 2**15).astype(np.int16)
    options = CHUNKS | {"sample_rate": rate}
    assert_close(streamed(causal, audio, [1, 441, 3000], **options), causal.embed(audio, **options))


def test_later_audio_changes_no_earlier_chunk(causal, sound):
    audio, heard = sound(20000), 4 * CHUNK_SAMPLES + 40
    changed = np.concatenate([audio[:heard], 4 * sound(20000 - heard, seed=1)])
    for encode in (
        lambda x: streamed(causal, x, [len(x)], **CHUNKS),
        lambda x: causal.embed(x, **CHUNKS),
    ):
        before, after = encode(audio), encode(changed)
        np.testing.assert_array_equal(after[:16], before[:16])
        assert np.abs(after[16:] - before[16:]).max(-1).min() > 1e-3


def test_a_chunk_comes_with_the_sample_that_its_delay_names(causal, sound):
    stream, audio = causal.stream(**CHUNKS), sound(20000)
    needed = round(stream.delay * 16000)
    assert needed == CHUNK_SAMPLES + 40
    assert stream.push(audio[: needed - 1]).shape == (0, causal.width)
    assert len(stream.push(audio[needed - 1 : needed])) == 4


def test_long_chunked_audio_embeds_exactly_as_if_it_had_no_windows(causal, sound):
    audio = sound(20000)
    assert_close(causal.embed(audio, window_seconds=1, **CHUNKS), causal.embed(audio, **CHUNKS))


def test_a_stream_compiles_once_and_its_memory_is_constant(streaming_run, sound, compilations):
    model, audio = bestrq_jax.load(streaming_run), sound(16000)

    def held():
        gc.collect()
        arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        on_host = sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces(arrays).traces
        )
        return on_host + sum(array.nbytes for array in jax.live_arrays())

    with compilations() as compiled:
        stream = model.stream(**CHUNKS)
    assert sum("step" in name for name in compiled) == 1
    with compilations() as compiled:
        stream.push(audio)
        tracemalloc.start()
        before = held()
        for _ in range(60):
            stream.push(audio)
        grown = held() - before
        tracemalloc.stop()
        stream.finish()
        streamed(model, audio, [123], **CHUNKS)
    assert compiled == [] and grown < 4 * 2 * CHUNK_SAMPLES


def test_a_bad_piece_is_refused_and_the_stream_goes_on(causal, sound):
    stream, audio = causal.stream(**CHUNKS), sound(20000)
    first = stream.push(audio[:5000, None])
    for piece, message in [(np.zeros((100, 2)), "mono"), (b"\0\0", "bytes"), ([np.nan], "NaN")]:
        with pytest.raises(UserError, match=message):
            stream.push(piece)
    frames = np.concatenate([first, stream.push(audio[5000:]), stream.finish()])
    assert_close(frames, causal.embed(audio, **CHUNKS))
    with pytest.raises(UserError, match="has finished"):
        stream.push(audio)
    assert causal.stream(**CHUNKS).finish().shape == (0, causal.width)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"left_chunks": None}, "constant memory"), ({"sample_rate": 44.1}, "in hertz")],
)
def test_a_bad_stream_option_is_named(causal, options, message):
    with pytest.raises(UserError, match=message):
        causal.stream(**options)


def test_a_run_that_cannot_stream_prints_the_command_that_adapts_it(
    tiny_run, sound, tmp_path, monkeypatch
):
    run = shutil.copytree(tiny_run, tmp_path / "Ann's run")
    with pytest.raises(UserError, match="cannot stream") as refusal:
        bestrq_jax.load(run).stream()
    words = shlex.split(str(refusal.value).splitlines()[-1])
    assert words[:3] == ["python", "-m", "bestrq_jax.main"]
    monkeypatch.chdir(tmp_path)
    # Settings for a process of its own.
    monkeypatch.setattr("bestrq_jax.cli.train.prepare_process", lambda **_: None)
    main(["train", *words[3:]])

    adapted = tmp_path / "Ann's run-streaming"
    old, new = (json.loads((path / "config.json").read_text()) for path in (run, adapted))
    assert new["init_from"] == str(run) and new["data"] == old["data"]
    assert new["model"] == old["model"] | {"floor": "fixed", "normalisation": "fixed"}
    assert new["train"] == old["train"] | {"steps": 1, "warmup_steps": 0}
    model, audio = bestrq_jax.load(adapted), sound(20000)
    assert_close(streamed(model, audio, [999], **CHUNKS), model.embed(audio, **CHUNKS))
