"""Speaker ID, or any label of a whole utterance. Without a preset, as SpeechBrain's template."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.speaker:SpeakerID"
    config.seed = 1986

    data = config.data
    data.label = "spk_id"  # The column to classify. A folder without it gives its subfolders.
    data.crop_seconds = placeholder(float)  # Cuts training utterances into pieces up to this long.
    data.buckets = 4  # An epoch ends with a part of a batch from each, and batch norm needs rows.

    model = config.model
    model.encoder = "xvector"  # With `init_from` a run that holds one, "conformer".
    defaults.add_conformer(model)
    model.freeze = "encoder"  # Of a Conformer. Or "front_end", or "nothing".
    model.mels = 23
    model.normalisation = "mean"
    model.tdnn_channels = 512
    model.tdnn_channels_out = 1500  # Of the last frame layer, the only one above a Conformer.
    model.tdnn_kernels = (5, 3, 3, 1, 1)
    model.tdnn_dilations = (1, 2, 3, 1, 1)
    model.emb_dim = 512

    augment = config.augment
    augment.keep_originals = True
    augment.noise = augment.speed = augment.drop_freq = augment.drop_chunk = True
    augment.drop_chunk_count = (1, 5)

    train = config.train
    train.epochs = 35
    train.rows_per_update = 16
    train.schedule = "linear"
    train.precision = "fp32"  # As in the template. This model magnifies the rounding of bf16.
    return config


_QUICK = {
    "data.buckets": 1,
    "data.crop_seconds": 3.0,
    "augment.keep_originals": False,
    "augment.speed": False,
    "augment.drop_freq": False,
    "augment.probability": 0.5,
    "train.epochs": 1000,
    "train.final_share": 0.02,
    "train.learning_rate": 3e-3,
    "train.warmup_steps": 20,
}

PRESETS = {
    "small": {
        **_QUICK,
        "model.mels": 40,
        "model.tdnn_channels": 128,
        "model.tdnn_channels_out": 384,
        "model.emb_dim": 128,
        "train.rows_per_update": 32,
        "train.steps": 800,
        "train.decay_steps": 800,
        "train.eval_every": 200,
    },
    "demo": {
        **_QUICK,
        "data.crop_seconds": None,
        "model.tdnn_channels": 64,
        "model.tdnn_channels_out": 128,
        "model.emb_dim": 64,
        "train.steps": 150,
        "train.decay_steps": 150,
        "train.log_every": 25,
        "train.eval_every": 50,
    },
}

SEARCH = {
    "model.emb_dim": [128, 256, 512, 768, 1024],
    "model.tdnn_channels": [128, 256, 512, 768, 1024],
}
