"""Windows and resampling, around stand-ins for the model whose right results are known."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.audio.headers import Header
from bestrq_jax.inference import enhancing
from bestrq_jax.inference.recordings import Recording, of_array
from tests.enhancement.tiny import noise


def blocks_of(recording, gain=lambda audio: 0.5):
    def compute(audio, samples):
        gains = np.array([[gain(row)] for row in audio], np.float32)
        return gains * audio, gains * np.ones(audio.shape[1] // 256 + 1, np.float32)

    for _, blocks in enhancing.Enhancing(compute, 256, batch_seconds=3)({0: recording}):
        yield from blocks


@pytest.fixture(scope="module", autouse=True)
def short_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(enhancing, "WINDOW_SECONDS", 1.0)
        yield


@settings(max_examples=40)
@given(
    rate=st.sampled_from([1000, 8000, 11025, 16000, 16001, 44100, 96000]),
    seconds=st.floats(0.05, 3.5),
    channels=st.integers(1, 3),
)
def test_a_constant_gain_reaches_every_sample_and_frequency(rate, seconds, channels):
    audio = noise((round(rate * seconds), channels))
    result = np.concatenate(list(blocks_of(of_array(audio, rate))))
    np.testing.assert_allclose(result, audio / 2, atol=1e-5)


def test_windows_that_disagree_meet_without_a_step():
    ramp = np.linspace(0.5, 1, 48000, dtype=np.float32)
    blocks = list(blocks_of(of_array(ramp, 16000), gain=lambda audio: audio[0]))
    gains = np.concatenate(blocks)[:, 0] / ramp
    assert len(blocks) > 2 and gains[-1] - gains[0] > 0.3
    assert np.abs(np.diff(gains)).max() < 1e-3


def test_memory_does_not_grow_with_the_recording():
    def peak(seconds):
        header = Header(seconds * 22050, 22050, 2)
        recording = Recording(header, lambda start, stop: noise((stop - start, 2)), "noise")
        tracemalloc.start()
        assert sum(map(len, blocks_of(recording))) == header.frames
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    whole = 160 * 22050 * 2 * 4
    assert peak(160) < peak(40) + whole / 4
