"""The settings of task.py. Any of them can also be given as --config.KEY=VALUE."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()  # See it for the keys of data, augment and train.
    config.task = "task.py:Classification"  # Relative to this file.
    config.data.label = placeholder(str)
    config.data.label = "spk_id"  # The manifest's column to learn.

    model = config.model
    defaults.add_conformer(model)  # The features' keys, and the sizes of any Conformer.
    model.floor = model.normalisation = "fixed"  # Or "peak" and "utterance", to ignore the level.
    model.encoder = "filterbank"  # Or "conformer", which init_from a pretraining run also sets.
    model.freeze = "nothing"  # Or "encoder".

    # Your network's keys. Add any that you need.
    model.hidden = 128
    model.dropout = 0.1

    train = config.train
    train.epochs = 20
    train.rows_per_update = 16
    train.learning_rate = 2e-3
    train.schedule = "linear"
    return config


# Chosen as config.py:NAME. Without data.train, "demo" runs on a built-in sample.
PRESETS = {
    "demo": {
        **defaults.DEMO_CONFORMER,
        "data.buckets": 1,
        "train.log_every": 20,
        "train.eval_every": 20,
    },
}

# For `bestrq search`: [choices], (low, high) or (low, high, "log").
SEARCH = {
    "model.hidden": [64, 128, 256],
    "train.learning_rate": (1e-4, 1e-2, "log"),
}
