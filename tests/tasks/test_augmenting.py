import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_collections import ConfigDict

from bestrq_jax.audio.augment_host import CODECS
from bestrq_jax.audio.reading import BadAudio
from bestrq_jax.augment_defaults import augment_config
from bestrq_jax.data import corpus as corpus_module
from bestrq_jax.data.loader import blank_batch
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.augmenting import OPERATIONS, Augmenter
from tests.audio.sounds import tones, write

SPEECH = tones(0.5)
WHITE = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
GRID = np.random.default_rng(1).normal(size=(60, 16)).astype(np.float32)
FEATURE_OPERATIONS = OPERATIONS[-6:]
ECHO = 300


def sine(hertz, samples=8000):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(samples) / 16000)).astype(np.float32)


def spectrum(audio):
    """One bin a hertz."""
    return np.abs(np.fft.rfft(audio * np.hanning(len(audio)), 16000))


def decibels(signal, noise):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(noise))


def corpus(folder, *clips):
    for index, clip in enumerate(clips):
        write(folder / f"{index}.wav", clip, subtype="FLOAT")
    return load_corpus(str(folder))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    response = np.zeros(2000, np.float32)
    response[[1000, 1000 + ECHO]] = -0.5, -0.25
    return {
        "train": corpus(tmp_path_factory.mktemp("train"), sine(500), sine(1500), sine(2500)),
        "noise": corpus(tmp_path_factory.mktemp("noise"), WHITE[:1000]),
        "rir": corpus(tmp_path_factory.mktemp("rir"), response),
    }


def make(*names, corpora=(), **options):
    corpora = dict(corpora)
    data = {key: key if key in corpora else None for key in ("channel", "noise", "rir")}
    config = ConfigDict({"data": data, "augment": augment_config()})
    config.augment.update(dict.fromkeys(names, True) | {"reverb_seconds": 0.1} | options)
    augmenter = Augmenter(config)
    augmenter.use(corpora)
    return augmenter


def example(augmenter, audio, seed=0, utterance=None):
    return augmenter.example(audio, np.random.default_rng(seed), True, utterance)


def stack(augmenter, rows, room=10000):
    batch = blank_batch(augmenter, room, len(rows))
    for slot, row in enumerate(rows):
        for name, value in row.items():
            batch[name][slot, ...][tuple(map(slice, value.shape))] = value
    return batch


def waveforms(augmenter, audio, rows=8):
    """`audio` under several seeds. Each row's padding must be zero, and is cut off."""
    batch = stack(augmenter, [example(augmenter, audio, seed) for seed in range(rows)])
    result = jax.device_get(jax.jit(lambda batch: augmenter.waveforms(batch, True))(batch))
    assert not any(row[length:].any() for row, length in zip(*result, strict=True))
    return [row[:length] for row, length in zip(*result, strict=True)]


def features(augmenter, grid, rows=32):
    batch = stack(augmenter, [example(augmenter, SPEECH, seed) for seed in range(rows)])
    padded = np.tile(np.pad(grid, ((0, 10), (0, 0)), constant_values=np.nan), (rows, 1, 1))
    run = jax.jit(lambda *arguments: augmenter.features(*arguments, True))
    result = np.asarray(run(padded, np.full(rows, len(grid)), batch))
    assert not result[:, len(grid) :].any()
    return result[:, : len(grid)]


def corrupt(augmenter, rows):
    return jax.device_get(jax.jit(augmenter.corrupt)(stack(augmenter, rows)))


def runs(flags):
    """The lengths of the stretches in which `flags` is true."""
    return np.diff(np.flatnonzero(np.diff(flags, prepend=False, append=False)))[::2].tolist()


def test_noise_reaches_an_snr_in_its_range_and_is_looped_to_the_end(corpora):
    augmenter = make("noise", corpora=corpora, noise_snr=(3.0, 9.0))
    rows = [example(augmenter, SPEECH, seed) for seed in range(8)]
    reached = []
    for noisy, clean in zip(*corrupt(augmenter, rows), strict=True):
        noise = noisy - clean
        reached.append(decibels(clean, noise))
        np.testing.assert_allclose(noise[7000:8000], noise[:1000], atol=1e-6)
    np.testing.assert_allclose(reached, [row["augment.noise.1"] for row in rows], atol=1e-3)
    assert 3 <= min(reached) < max(reached) - 2 <= 7


def test_babble_is_the_other_utterances_at_its_snr(corpora):
    augmenter = make("babble", corpora=corpora, babble_snr=(5.0, 5.0), babble_voices=20)
    row = augmenter.load(corpora["train"][0], np.random.default_rng(0), True)
    [noisy], [clean] = corrupt(augmenter, [row])
    assert decibels(clean, noisy - clean) == pytest.approx(5, abs=1e-3)
    own, *others = spectrum((noisy - clean)[:8000])[[500, 1500, 2500]]
    assert own < 1e-3 * min(others)


def test_reverb_adds_the_echo_in_step_and_keeps_the_level(corpora):
    augmenter = make("reverb", corpora=corpora)
    [noisy], [clean] = corrupt(augmenter, [example(augmenter, WHITE)])
    gain = clean[0] / WHITE[0]
    assert 0.8 < gain < 1
    np.testing.assert_allclose(clean[:8000], gain * WHITE, atol=1e-6)
    echo = np.pad(0.5 * clean[: 8000 - ECHO], (ECHO, 2000))
    np.testing.assert_allclose(noisy, clean + echo, atol=1e-6)
    assert np.abs(noisy).sum() == pytest.approx(np.abs(WHITE).sum(), rel=1e-5)


def test_the_enhancement_target_has_its_scale_within_the_whole_mixture(corpora):
    augmenter = make("reverb", "babble", "noise", corpora=corpora)
    speech = np.random.default_rng(5).normal(0, 0.1, 8000).astype(np.float32)
    rows = [example(augmenter, speech, seed) for seed in range(4)]
    for noisy, clean in zip(*corrupt(augmenter, rows), strict=True):
        assert np.abs(clean).max() < 0.8 * np.abs(speech).max()
        assert noisy @ clean / (clean @ clean) == pytest.approx(1, abs=0.05)


def test_speed_moves_the_pitch_and_the_length():
    augmenter = make("speed", speeds=(90, 100, 110))
    found = {(len(row), spectrum(row).argmax()) for row in waveforms(augmenter, sine(1000), 16)}
    assert found == {(8889, 900), (8000, 1000), (7273, 1100)}
    assert augmenter.room(8000) == 8889


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_adds_a_little_error_without_delay_or_clipping(codec):
    loud = 5 * SPEECH
    coded = example(make("codec", codecs=(codec,)), loud)["audio"]
    assert 12 < decibels(loud, coded - loud) < 60


def test_drop_freq_removes_its_band_alone():
    augmenter = make("drop_freq", drop_freq_start=(0.3, 0.3), drop_freq_count=(1, 1))
    audio = sine(1000) + sine(2674) + sine(5000)
    [notched] = waveforms(augmenter, audio, 1)
    kept = (spectrum(notched) / spectrum(audio))[[1000, 2674, 5000]]
    np.testing.assert_allclose(kept, [1, 0, 1], atol=0.01)


def test_drop_chunk_zeroes_whole_spans_within_the_row():
    augmenter = make("drop_chunk", drop_chunk_count=(1, 3), drop_chunk_samples=(100, 200))
    rows = waveforms(augmenter, WHITE, 32)
    spans = [runs(row == 0) for row in rows]
    assert {len(each) for each in spans} == {1, 2, 3}
    assert all(min(each) >= 100 and sum(each) <= 600 for each in spans)
    assert all(((row == WHITE) | (row == 0)).all() for row in rows)


def test_clipping_flattens_what_is_over_its_level_and_keeps_the_peak():
    [clipped] = waveforms(make("clip", clip_level=(0.25, 0.25)), SPEECH, 1)
    peak = np.abs(SPEECH).max()
    np.testing.assert_allclose(clipped, np.clip(4 * SPEECH, -peak, peak), atol=1e-6)


def test_amplitude_sets_the_peak():
    rows = waveforms(make("amplitude", amplitude_peak=(0.6, 0.9)), SPEECH)
    peaks = np.abs(rows).max(1)
    assert 0.6 <= peaks.min() < peaks.max() - 0.1 <= 0.8
    np.testing.assert_allclose(rows, np.outer(peaks, SPEECH / np.abs(SPEECH).max()), atol=1e-6)


def test_bit_depth_leaves_only_the_values_of_its_type():
    def depth(row):
        if (row == SPEECH.astype(np.float16)).all():
            return "float16"
        for levels in (127, 32767):
            steps = row / np.abs(SPEECH).max() * levels
            if np.allclose(steps, steps.round(), atol=0.01) and abs(steps).max().round() == levels:
                return levels if np.abs(row - SPEECH).max() < 1 / levels else None

    assert set(map(depth, waveforms(make("bit_depth"), SPEECH, 16))) == {"float16", 127, 32767}


@pytest.mark.parametrize("name, unit, axis", [("time", "frames", 0), ("freq", "bins", 1)])
class TestFeatures:
    def test_a_shift_is_circular_within_the_row(self, name, unit, axis):
        rows = features(make(f"{name}_shift", **{f"{name}_shift_{unit}": (2, 4)}), GRID)
        shifts = {np.roll(GRID, by, axis).tobytes() for by in (2, 3, 4)}
        assert {row.tobytes() for row in rows} == shifts

    def test_a_drop_sets_whole_spans_to_the_mean(self, name, unit, axis):
        options = {f"{name}_drop_count": (1, 1), f"{name}_drop_{unit}": (2, 4)}
        sizes = set()
        for row in features(make(f"{name}_drop", **options), GRID):
            dropped = (row == 0).all(1 - axis)
            np.testing.assert_array_equal(row, GRID * np.expand_dims(~dropped, 1 - axis))
            [size] = runs(dropped)
            sizes |= set() if dropped[-1] else {size}
        assert sizes == {2, 3, 4}

    def test_a_warp_moves_the_middle_and_keeps_the_order_and_the_ends(self, name, unit, axis):
        ramp = np.indices(GRID.shape, np.float32)[axis]
        rows = features(make(f"{name}_warp", **{f"{name}_warp_{unit}": 4}), ramp)
        moves = np.moveaxis(rows - ramp, axis + 1, 1)
        np.testing.assert_allclose(moves[:, 0], 0, atol=1e-4)
        # A side that is squeezed to one step has only its start.
        assert np.median(np.abs(moves[:, -1])) < 1e-4
        assert np.diff(rows, axis=axis + 1).min() > 0
        assert -4.2 < moves.min() < -2 and 2 < moves.max() < 4.2


def test_a_row_too_short_to_warp_stays_as_it_is():
    assert (features(make("time_warp"), GRID[:40], 4) == GRID[:40]).all()


@pytest.fixture(scope="module")
def everything(corpora):
    """All operations, and a compiled pass through them with stand-in features."""
    augmenter = make(*OPERATIONS, corpora=corpora, keep_originals=True, time_warp_frames=5)

    @jax.jit
    def run(batch):
        audio, samples = augmenter.waveforms(batch, True)
        grids = audio.reshape(len(audio), -1, 100)[..., :16]
        return audio, samples, augmenter.features(grids, samples // 100, batch, True)

    return augmenter, lambda rows, room=10000: jax.device_get(run(stack(augmenter, rows, room)))


@settings(max_examples=15)
@given(st.integers(1, 8000), st.integers(0, 2**32))
def test_a_row_does_not_depend_on_its_batch_or_padding(everything, length, seed):
    augmenter, run = everything
    row = example(augmenter, WHITE[:length], seed)
    audio, samples, grids = (each[1] for each in run([row], 8500))
    others = [example(augmenter, 3 * SPEECH, seed + 1), {}]
    wide_audio, wide_samples, wide_grids = (each[5] for each in run([*others, row]))
    assert samples == wide_samples <= augmenter.room(length)
    assert not wide_audio[samples:].any() and not wide_grids[samples // 100 :].any()
    # Rounding may move a rare sample across a step of the bit depth.
    assert np.isclose(wide_audio[:8500], audio, atol=1e-4).mean() > 0.999
    assert np.isclose(wide_grids[:85], grids, atol=1e-4).mean() > 0.99


def test_silence_and_filler_stay_silent(everything):
    augmenter, run = everything
    for seed in range(6):
        silent = [example(augmenter, np.zeros(size, np.float32), seed) for size in (1, 8000)]
        audio, _, grids = run([*silent, {}])
        assert not audio.any() and not grids.any()


def test_originals_come_first_and_untouched(everything):
    augmenter, run = everything
    clips = [SPEECH, WHITE, SPEECH[:5000]]
    audio, samples, grids = run([example(augmenter, clip, 3) for clip in clips])
    assert samples.tolist()[:3] == [8000, 8000, 5000]
    for index, clip in enumerate(clips):
        np.testing.assert_array_equal(audio[index], np.pad(clip, (0, 10000 - len(clip))))
        np.testing.assert_array_equal(grids[index], audio[index].reshape(-1, 100)[:, :16])
        assert np.abs(audio[index + 3] - audio[index]).max() > 0.1
    assert augmenter.repeat(np.arange(2), True).tolist() == [0, 1, 0, 1]


def test_the_generator_alone_decides_a_row(everything, corpora):
    def draws(augmenter, seed):
        return {key: value.tobytes() for key, value in example(augmenter, SPEECH, seed).items()}

    fresh = make(*OPERATIONS, corpora=corpora, keep_originals=True, time_warp_frames=5)
    with ThreadPoolExecutor(3) as threads:
        rows = list(threads.map(functools.partial(draws, fresh), [2, 1, 0]))
    assert rows[::-1] == [draws(everything[0], seed) for seed in range(3)]
    assert rows[0] != rows[1]


def test_outside_training_nothing_is_augmented(everything):
    augmenter, _ = everything
    row = augmenter.example(SPEECH, np.random.default_rng(0), False)
    assert row.keys() == {"audio", "samples"} and row["audio"] is SPEECH
    batch = stack(augmenter, [row])
    audio, samples = augmenter.waveforms(batch, False)
    assert audio is batch["audio"] and samples is batch["samples"]
    assert augmenter.features(GRID, samples, batch, False) is GRID
    assert augmenter.repeat(samples, False) is samples


def test_what_is_off_or_has_no_source_costs_nothing_and_says_so():
    augmenter, rng = make("noise", "reverb", keep_originals=True), np.random.default_rng(0)
    batch = stack(augmenter, [augmenter.example(SPEECH, rng, True)])
    assert rng.random() == np.random.default_rng(0).random()
    assert augmenter.blank(10).keys() == {"audio", "samples"} and augmenter.room(10) == 10

    def step(batch):
        return augmenter.features(*augmenter.waveforms(batch, True), batch, True)

    assert not jax.make_jaxpr(step)(batch).eqns
    reverb, noise = augmenter.notes()
    assert "data.rir" in reverb and "data.noise" in noise and "bestrq download" in noise
    assert not make().notes()


def test_probability_is_the_share_of_rows_that_change():
    rows = waveforms(make("amplitude", "speed", speeds=(90,), probability=0.25), SPEECH, 200)
    assert 130 < sum(np.array_equal(row, SPEECH) for row in rows) < 170


def test_pick_applies_from_one_to_all_of_each_kind():
    augmenter = make("clip", "amplitude", "bit_depth", *FEATURE_OPERATIONS, pick=True)
    applied = np.array([example(augmenter, SPEECH, n)["augment.applied"] for n in range(100)])
    assert set(applied[:, :3].sum(1)) == {1, 2, 3}
    assert set(applied[:, 3:].sum(1)) == {1, 2, 3, 4, 5, 6}
    assert not applied.all(0).any()


def test_long_noise_is_read_in_part_and_short_noise_once(tmp_path, monkeypatch):
    ramp = np.linspace(0.1, 1, 30 * 16000, dtype=np.float32)
    augmenter = make("noise", corpora={"noise": corpus(tmp_path, WHITE, ramp)})
    reads, read_audio = [], corpus_module.read_audio

    def recorded(path, **options):
        reads.append((path.name, options["samples"]))
        return read_audio(path, **options)

    monkeypatch.setattr(corpus_module, "read_audio", recorded)
    noises = [example(augmenter, SPEECH[:4000], seed)["augment.noise.0"] for seed in range(30)]
    assert set(reads) == {("1.wav", 4000)}
    starts = [noise[0] for noise in noises if noise.min() > 0]
    assert 5 < len(starts) < 25 and np.ptp(starts) > 0.5


@pytest.mark.parametrize("name, key", [("noise", "noise"), ("reverb", "rir"), ("babble", "train")])
class TestUnreadableSources:
    def test_one_is_named_once_and_another_is_drawn(self, name, key, tmp_path, capsys):
        corpora = {key: corpus(tmp_path, WHITE, WHITE, WHITE)}
        (tmp_path / "1.wav").write_text("damaged")
        augmenter = make(name, corpora=corpora)
        assert all(example(augmenter, SPEECH, seed)["augment.applied"][0] for seed in range(20))
        assert capsys.readouterr().err.count("1.wav") == 1

    def test_all_of_them_stop_the_run(self, name, key, tmp_path):
        corpora = {key: corpus(tmp_path, WHITE)}
        (tmp_path / "0.wav").unlink()
        with pytest.raises(UserError, match=rf"data\.{key}.*0\.wav") as caught:
            make(name, corpora=corpora)
        assert not isinstance(caught.value, BadAudio)


def test_noise_that_is_all_silence_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"0\.wav: is silent"):
        make("noise", corpora={"noise": corpus(tmp_path, 0 * WHITE)})


def test_a_row_goes_without_babble_if_no_partner_can_be_read(tmp_path):
    train = corpus(tmp_path, SPEECH, WHITE)
    (tmp_path / "1.wav").unlink()
    row = make("babble", corpora={"train": train}).load(train[0], np.random.default_rng(0), True)
    assert not row["augment.applied"].any() and (row["audio"] == SPEECH).all()


@pytest.mark.parametrize(
    "key, value",
    [
        ("probability", 1.5),
        ("speeds", (0.9, 1.1)),
        ("speeds", ()),
        ("codecs", ("aac",)),
        ("noise_snr", (15.0, 0.0)),
        ("clip_level", (0.0, 0.5)),
        ("time_drop_count", (2,)),
        ("time_warp_frames", 0),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=rf"augment\.{key} is"):
        make(**{key: value})
