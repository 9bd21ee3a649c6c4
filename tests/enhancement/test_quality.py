import numpy as np
import pytest

from bestrq_jax.audio.quality import si_sdr, stoi
from tests.enhancement.tiny import noise

TIME = np.arange(16000) / 16000


def test_si_sdr_ignores_level_and_offset():
    clean, other = np.sin(2 * np.pi * 100 * TIME), np.sin(2 * np.pi * 700 * TIME)
    assert si_sdr(clean, 0.3 * (clean + other / 10) + 1) == pytest.approx(20)


def test_si_sdr_is_finite_for_a_copy_and_for_silence():
    assert si_sdr(noise(99), noise(99)) == pytest.approx(80)
    assert si_sdr(noise(99), np.zeros(99)) == pytest.approx(-80)


def test_stoi_falls_with_noise():
    clean = noise(16000) * np.sin(9 * TIME)
    assert stoi(clean, clean) == pytest.approx(1)
    assert 0 < stoi(clean, clean + 2 * noise(16000, 1)) < 0.7


@pytest.mark.parametrize(
    "clean", [noise(1), noise(6200), np.zeros(16000), noise(16000) * (TIME < 0.1)]
)
def test_a_clip_with_too_little_speech_has_no_stoi(clean):
    assert stoi(clean, noise(len(clean), 1)) is None
