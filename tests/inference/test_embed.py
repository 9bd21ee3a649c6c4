import shutil

import jax
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

import bestrq_jax
from bestrq_jax import UserError
from bestrq_jax.inference.batching import plan_batches, rung
from bestrq_jax.inference.windows import split_windows

# Audio of up to this length shares one compilation.
SHORT = 20000


def assert_close(actual, expected, atol=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


def test_frames_are_those_of_the_model_on_the_unpadded_clip(encoder, sound):
    clip, module = sound(12345), encoder.saved.model().encoder
    direct = jax.jit(lambda x: module(*module.features(x[None], np.array([len(x)]))))(clip)
    frames = encoder.embed(clip)
    assert frames.shape == (20, encoder.width) and frames.dtype == np.float32
    assert_close(frames, np.asarray(direct[0]))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4, "left_chunks": 2}])
def test_a_clip_embeds_the_same_alone_beside_longer_ones_and_in_any_order(encoder, sound, options):
    lengths = [1, 159, 160, 640, 801, 9999, SHORT, 40000]
    clips = [sound(length, seed) for seed, length in enumerate(lengths)]
    order = np.random.default_rng(0).permutation(len(clips))
    together = encoder.embed(clips, **options)
    shuffled = encoder.embed([clips[index] for index in order], **options)
    for place, index in enumerate(order):
        assert_close(shuffled[place], together[index])
    for clip, beside_longer in zip(clips[:-1], together, strict=False):
        [alone] = encoder.embed([clip], **options)
        assert len(alone) == len(clip) // 640 + 1 and np.isfinite(alone).all()
        assert_close(beside_longer, alone)


def test_one_layer_is_that_row_of_all_layers(encoder, sound):
    clip = sound(SHORT)
    every = encoder.embed(clip, layer="all")
    assert every.shape == (encoder.layers + 1, 32, encoder.width)
    assert_close(encoder.embed(clip), every[-1])
    assert_close(encoder.embed(clip, layer=1), every[1])
    assert_close(encoder.embed(clip, layer=-2), every[1])
    assert np.abs(np.diff(every, axis=0)).max((1, 2)).min() > 0.1


def test_files_and_arrays_at_any_rate_give_the_same_frames(encoder, sound, tmp_path):
    audio = soxr.resample(np.stack([sound(SHORT, 1), sound(SHORT, 2)], 1), 16000, 44100)
    soundfile.write(tmp_path / "call.wav", audio, 44100, "FLOAT")
    mixed = encoder.embed(tmp_path / "call.wav")
    right = encoder.embed(str(tmp_path / "call.wav"), channel=1)
    assert len(mixed) == 32 and np.abs(mixed - right).max() > 0.1
    assert_close(encoder.embed(audio, sample_rate=44100), mixed)
    assert_close(encoder.embed(audio.T, sample_rate=44100, channel=1), right)


def test_a_folder_gives_frames_by_name_and_a_list_never_shifts(encoder, sound, tmp_path, capsys):
    (tmp_path / "b").mkdir()
    soundfile.write(tmp_path / "b" / "good.flac", sound(SHORT), 16000)
    (tmp_path / "bad.wav").write_text("not audio")
    found = encoder.embed(tmp_path)
    assert list(found) == ["b/good"] and "bad.wav" in capsys.readouterr().err
    assert_close(found["b/good"], encoder.embed(tmp_path / "b" / "good.flac"))
    with pytest.raises(UserError, match=r"bad\.wav"):
        encoder.embed([tmp_path / "bad.wav", tmp_path / "b" / "good.flac"])
    assert encoder.embed([]) == []


def test_new_lengths_and_chunk_sizes_on_a_rung_compile_nothing(encoder, sound, compilations):
    encoder.embed(sound(SHORT), chunk_size=4, left_chunks=2)
    with compilations() as compiled:
        frames = [encoder.embed(sound(19000), chunk_size=size) for size in (3, 5)]
    assert compiled == [] and np.abs(frames[0] - frames[1]).max() > 1e-3


def test_long_audio_is_the_middles_of_overlapping_windows(encoder, sound, tmp_path):
    # Windows of 30 frames have margins of 2, and the last one ends with the audio.
    audio = sound(50 * 640 + 7)
    soundfile.write(tmp_path / "long.wav", audio, 16000, "FLOAT")
    parts = [encoder.embed(audio[start * 640 : (start + 30) * 640]) for start in (0, 21)]
    expected = np.concatenate([parts[0][:28], parts[1][7:]])
    assert_close(encoder.embed(audio, window_seconds=1.2), expected)
    assert_close(encoder.embed(tmp_path / "long.wav", window_seconds=1.2), expected)


@settings(max_examples=200)
@given(st.integers(1, 10**7), st.integers(24, 1500), st.integers(1, 20))
def test_windows_give_each_frame_once_and_away_from_cuts(samples, frames, unit):
    done = 0
    for start, stop, kept in split_windows(samples, stride=640, frames=frames, unit=unit):
        assert start % (unit * 640) == 0 and 0 < stop - start <= frames * 640
        assert start // 640 + kept.start == done and kept.stop > kept.start
        assert start == 0 or kept.start >= frames // 12
        assert stop == samples or kept.stop <= frames - frames // 12
        done += kept.stop - kept.start
    assert done == samples // 640 + 1


@given(st.lists(st.integers(1, 1501), max_size=200), st.integers(1, 20000))
def test_batches_hold_each_clip_once_within_the_budget(lengths, budget):
    batches = plan_batches(lengths, budget)
    assert sorted(i for batch in batches for i in batch.members) == list(range(len(lengths)))
    for members, rows, frames in batches:
        assert len(members) <= rows and max(lengths[i] for i in members) <= frames == rung(frames)
        assert rows == 1 or rows * frames <= budget


def test_a_corpus_takes_few_shapes_and_little_padding():
    lengths = np.random.default_rng(0).integers(30, 1500, 5000).tolist()
    batches = plan_batches(lengths, 1024)
    assert len({(batch.rows, batch.frames) for batch in batches}) <= 24
    assert sum(batch.rows * batch.frames for batch in batches) < 1.12 * sum(lengths)
    # A few clips would not repay a compilation each.
    assert len({batch.frames for batch in plan_batches(range(100, 500, 20), 1024)}) <= 3


def test_a_moved_run_embeds_without_its_data(encoder, tiny_run, tiny_corpus, sound, tmp_path):
    moved = shutil.copytree(tiny_run, tmp_path / "moved")
    # Renaming the shared folders would disturb other tests, so every mention of them goes instead.
    shutil.rmtree(moved / "data")
    for file in (moved / "config.json", moved / "meta.json"):
        text = file.read_text().replace(str(tiny_corpus), str(tmp_path / "deleted"))
        file.write_text(text.replace(str(tiny_run), str(tmp_path / "deleted")))
    assert str(tmp_path / "deleted") in (moved / "config.json").read_text()
    assert_close(bestrq_jax.load(moved).embed(sound(SHORT)), encoder.embed(sound(SHORT)), atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "layer is 3. Give 0 .* to 2"),
        ({"layer": "last"}, "layer is 'last'"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"chunk_size": 0.32}, "count of frames"),
        ({"chunk_size": 8, "left_chunks": -1}, "left_chunks is -1"),
        ({"left_chunks": 2}, "needs a chunk_size"),
        ({"sample_rate": 16}, "in hertz"),
        ({"window_seconds": float("nan")}, "window_seconds is nan"),
        ({"window_seconds": 1, "chunk_size": 24}, "raise window_seconds"),
        ({"batch_seconds": 0}, "batch_seconds is 0"),
    ],
)
def test_a_bad_option_is_named(encoder, sound, options, message):
    with pytest.raises(UserError, match=message):
        encoder.embed(sound(SHORT), **options)
