"""A tiny corpus whose classes are easy to tell apart, and a tiny run on it."""

import numpy as np
import soundfile

CLASSES = {"ana": 300, "bo b": 1200, "zoë": 3500}
TINY = {
    "data.buckets": 1,
    "model.mels": 12,
    "model.tdnn_channels": 8,
    "model.tdnn_channels_out": 12,
    "model.tdnn_kernels": "3,1",
    "model.tdnn_dilations": "2,1",
    "model.emb_dim": 10,
    "augment.drop_freq": False,
    "augment.drop_chunk": False,
    "train.rows_per_update": 7,
    "train.learning_rate": 0.01,
    "train.steps": 60,
    "train.eval_every": 30,
    "train.log_every": 1,
}


def voice(name, samples, seed=0):
    """A tone that comes and goes, since a steady one is lost with the features' mean."""
    rng, time = np.random.default_rng(seed), np.arange(samples) / 16000
    gate = np.sin(2 * np.pi * rng.uniform(4, 6) * time + rng.uniform(0, 6)) > 0
    tone = 0.3 * gate * np.sin(2 * np.pi * CLASSES[name] * time)
    return (tone + rng.normal(0, 0.01, samples)).astype(np.float32)


def write_voices(folder):
    """As VoxCeleb lies: class, recording, utterance."""
    for number, name in enumerate(CLASSES):
        for index in range(15):
            path = folder / name / f"video{index // 3}" / f"{index % 3}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            audio = voice(name, 9000 + 70 * index, 100 * number + index)
            soundfile.write(path, audio, 16000, "FLOAT")
    return folder


def settings(data, overrides=()):
    return {
        key: str(value) for key, value in (TINY | {"data.train": data, **dict(overrides)}).items()
    }


def train_voices(workdir, data, overrides=()):
    from bestrq_jax.training.config import read_config
    from bestrq_jax.training.trainer import train

    values = {key: value for key, value in settings(data, overrides).items() if value != "None"}
    assert train(read_config("speaker_id", values), workdir)
    return workdir
