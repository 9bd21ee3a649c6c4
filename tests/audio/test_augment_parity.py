"""Each operation beside SpeechBrain's, on one unpadded row and with the same draws."""

import jax
import numpy as np
import pytest
import soundfile

from bestrq_jax.audio import augment_features, augment_host, augment_waveforms
from tests.audio.sounds import tones

torch = pytest.importorskip("torch")
time_domain = pytest.importorskip("speechbrain.augment.time_domain")
freq_domain = pytest.importorskip("speechbrain.augment.freq_domain")
signal_processing = pytest.importorskip("speechbrain.processing.signal_processing")

AUDIO = tones(0.25)
GRID = np.random.default_rng(0).normal(size=(50, 12)).astype(np.float32)


def theirs(module, row, *others):
    return module(torch.tensor(row)[None], *others)[0].numpy()


def ours(operation, row, *draws):
    return jax.jit(operation)(row, len(row), *draws)


def test_noise_is_mixed_alike(tmp_path):
    noise = np.random.default_rng(1).normal(0, 0.1, len(AUDIO)).astype(np.float32)
    soundfile.write(tmp_path / "noise.wav", noise, 16000, "FLOAT")
    manifest = tmp_path / "noise.csv"
    manifest.write_text(f"ID,duration,wav,wav_format,wav_opts\nn,0.25,{tmp_path}/noise.wav,wav,\n")
    module = time_domain.AddNoise(str(manifest), snr_low=7, snr_high=7, start_index=0)
    mixed, _ = ours(augment_waveforms.add_noise, AUDIO, noise, 7.0)
    np.testing.assert_allclose(mixed, theirs(module, AUDIO, torch.ones(1)), atol=1e-6)


def test_reverberation_is_alike_where_nothing_wraps_around():
    audio = np.pad(AUDIO[:3000], (100, 900))
    response = np.random.default_rng(2).normal(0, 0.05, 800).astype(np.float32)
    response[40] = 0.7
    wet, _ = ours(augment_waveforms.reverberate, audio, augment_host.align_response(response, 1600))
    expected = theirs(signal_processing.reverberate, audio, torch.tensor(response)[None])
    np.testing.assert_allclose(wet, expected, atol=1e-5)


@pytest.mark.parametrize("start", [0.01, 0.3, 0.99])
def test_notches_are_alike(start):
    module = time_domain.DropFreq(start, start, 2, 2)
    notched = ours(augment_waveforms.drop_bands, AUDIO, augment_host.notch_taps([start] * 2, 0.1))
    np.testing.assert_allclose(notched, theirs(module, AUDIO), atol=1e-5)


def test_clipping_and_amplitude_are_alike():
    clipped = ours(augment_waveforms.clip, AUDIO, 0.3)
    np.testing.assert_allclose(clipped, theirs(time_domain.DoClip(0.3, 0.3), AUDIO), atol=1e-6)
    scaled = ours(augment_waveforms.set_peak, AUDIO, 0.8)
    np.testing.assert_allclose(scaled, theirs(time_domain.RandAmp(0.8, 0.8), AUDIO), atol=1e-6)


@pytest.mark.parametrize("depth", augment_waveforms.LEVELS)
def test_bit_depths_are_alike(depth):
    audio = AUDIO * np.geomspace(1, 1e-4, len(AUDIO), dtype=np.float32)
    reduced = ours(augment_waveforms.reduce_depth, audio, augment_waveforms.LEVELS[depth])
    expected = theirs(time_domain.DropBitResolution(depth), audio)
    # A sample within rounding of a step may fall on either side of it.
    assert np.isclose(reduced, expected, rtol=1e-6, atol=0).mean() > 0.998


@pytest.mark.parametrize("percent", [85, 105])
def test_speed_is_alike_within_the_band_of_speech(percent):
    expected = theirs(time_domain.SpeedPerturb(16000, [percent]), AUDIO)
    changed = augment_host.change_speed(AUDIO, percent)
    assert changed.shape == expected.shape
    np.testing.assert_allclose(changed[100:-100], expected[100:-100], atol=1e-3)


@pytest.mark.parametrize("pivot, by", [(4, -3), (20, 0), (20, 2), (45, 4)])
def test_warps_are_alike(pivot, by, monkeypatch):
    draws = iter([pivot, pivot + by - 1])
    monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor([next(draws)]))
    warped = ours(augment_features.warp, GRID, 4, pivot - 4, by)
    np.testing.assert_allclose(warped, theirs(freq_domain.Warping(4), GRID), atol=5e-5)
