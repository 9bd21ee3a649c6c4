"""Speech enhancement. Without a preset, the values are those of SpeechBrain's template."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.enhancement:Enhancement"
    config.seed = 4234
    config.data.crop_seconds = placeholder(float)  # Trains on pieces of at most this length.

    model = config.model
    model.window_ms = 32.0
    model.hop_ms = 16.0
    model.layers = 2
    model.width = 256  # Of each direction of an LSTM.
    model.projection = 128  # Between the LSTMs.
    model.dropout = 0.0
    model.loss = "features"  # Their squared error, or that of the "waveform" in decibels.
    model.first_mask = 0.0  # Where an untrained mask lies. At 1, the input passes.

    augment = config.augment
    augment.noise = augment.reverb = True  # Where data.noise and data.rir are given.
    augment.gain = (0.0, 0.0)  # In decibels, on a training row's input and target alike.

    train = config.train
    train.epochs = 20
    train.rows_per_update = 8
    train.learning_rate = 1e-4
    return config


_QUICK = {
    "data.buckets": 1,
    "data.crop_seconds": 2.0,
    "model.first_mask": 0.7,
    "model.loss": "waveform",
    "train.epochs": 1000,
    "train.schedule": "linear",
    "train.final_share": 0.02,
    "train.betas": (0.9, 0.98),
}

PRESETS = {
    "small": {
        **_QUICK,
        "model.width": 128,
        "model.projection": 128,
        "augment.gain": (-15.0, 10.0),
        "train.rows_per_update": 16,
        "train.steps": 2000,
        "train.decay_steps": 2000,
        "train.warmup_steps": 50,
        "train.learning_rate": 3e-3,
        "train.eval_every": 500,
    },
    "demo": {
        **_QUICK,
        "model.width": 64,
        "model.projection": 64,
        "train.steps": 400,
        "train.decay_steps": 400,
        "train.warmup_steps": 20,
        "train.learning_rate": 5e-3,
        "train.log_every": 50,
        "train.eval_every": 100,
    },
}
