"""Rounding grows with the model, so the tolerances are also checked at full size, on speech."""

import numpy as np
import pytest
import soundfile

import bestrq_jax
from benchmarks.long_audio import clips_of
from benchmarks.models import untrained_run

pytestmark = pytest.mark.slow


@pytest.fixture
def clips(shared_data):
    paths = clips_of(shared_data / "LibriSpeech" / "test-clean")
    paths.sort(key=lambda path: soundfile.info(path).frames)
    return [paths[round(share * len(paths))] for share in (0, 0.4, 0.71)]


def test_speech_embeds_the_same_alone_and_beside_longer_clips(clips, tmp_path):
    untrained_run(tmp_path, "bestrq:")
    model = bestrq_jax.load(tmp_path)
    for clip, together in zip(clips, model.embed(clips), strict=True):
        assert np.abs(together - model.embed(clip)).max() < 1e-5


def test_streamed_speech_equals_the_chunked_offline_frames(clips, tmp_path):
    untrained_run(tmp_path, "bestrq:streaming")
    model, chunks = bestrq_jax.load(tmp_path), {"chunk_size": 8, "left_chunks": 16}
    audio, _ = soundfile.read(clips[-1])
    cuts = np.sort(np.random.default_rng(0).integers(len(audio), size=50))
    stream = model.stream(**chunks)
    frames = np.concatenate([*map(stream.push, np.split(audio, cuts)), stream.finish()])
    assert len(frames) % 8 and np.abs(frames - model.embed(audio, **chunks)).max() < 1e-4
