"""Sequence-to-sequence recognition. Without a preset, the values are SpeechBrain's template's."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults

_AUGMENTATION = (
    *("speed", "reverb", "babble", "noise", "drop_freq", "drop_chunk"),
    *("clip", "amplitude", "bit_depth"),
    *("time_shift", "freq_shift", "time_warp", "freq_warp", "time_drop", "freq_drop"),
)


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.asr:ASR"
    config.seed = 2602
    config.tokenizer = placeholder(str)  # A run or a .model file. By default, that of `lm`.
    config.lm = placeholder(str)  # A language model's run, which this one keeps a copy of.

    model = config.model
    model.tokens = "unigram"  # Or "bpe" or "characters". Learned if there is no tokenizer to take.
    model.vocabulary = 1000  # The most pieces that it may learn.
    model.encoder = "crdnn"  # With `init_from` a run that holds one, "conformer".
    defaults.add_conformer(model)
    model.freeze = "nothing"  # Of a Conformer from `init_from`. Or "front_end", or "encoder".
    model.mels = 40
    model.normalisation = "fixed"  # By the statistics of the corpus, or of each "utterance".
    model.conv_channels = (128, 256)
    model.rnn_layers = 4
    model.rnn_width = 1024
    model.dense_layers = 2
    model.dense_width = 512
    model.embedding = 128
    model.decoder_width = 1024
    model.attention_width = 1024
    model.location_channels = 10
    model.location_radius = 100  # In encoder frames of 40 ms.
    model.dropout = 0.15
    model.label_smoothing = 0.1
    model.ctc_weight = 0.5  # CTC's share of the loss.
    model.ctc_epochs = 5  # The first epochs, in which CTC has that share.
    model.blank_share = 0.0  # Above 0, the probability that CTC's blank starts at.

    augment = config.augment
    augment.keep_originals = augment.pick = True
    augment.update(dict.fromkeys(_AUGMENTATION, True))
    augment.speeds = (85, 90, 95, 105, 110, 115)

    train = config.train
    train.epochs = 15
    train.rows_per_update = 8
    train.optimiser = "adadelta"
    train.learning_rate = 1.0
    train.betas = (0.9, 0.95)
    train.schedule = "newbob"

    # For the test, `evaluate` and `transcribe`. 0 turns off any of the last five.
    config.decode = decode = ConfigDict()
    decode.beam = 80
    decode.valid_beam = 8  # Validation takes this one, and no language model.
    decode.temperature = 1.25
    decode.lm_temperature = 1.25
    decode.lm_weight = 0.5
    decode.ctc_weight = 0.0  # Of CTC's prefix scores. The decoder has the rest.
    decode.coverage_weight = 1.5
    decode.end_threshold = 1.5  # An end needs a log-probability above this times the best one.
    decode.max_shift = 240  # The most frames that the attention's peak may move in a step.
    return config


_QUICK = {
    **{f"augment.{name}": False for name in (*_AUGMENTATION, "keep_originals", "pick")},
    "model.tokens": "characters",
    "model.freeze": "front_end",
    "model.normalisation": "utterance",
    "model.dense_layers": 1,
    "model.embedding": 32,
    "model.location_channels": 4,
    "model.location_radius": 15,
    "model.ctc_epochs": 1000,
    "train.epochs": 1000,
    "train.optimiser": "adamw",
    "train.betas": (0.9, 0.98),
    "train.schedule": "linear",
    "train.final_share": 0.02,
    "decode.beam": 16,
    "decode.valid_beam": 4,
    "decode.temperature": 1.0,
    "decode.lm_temperature": 1.0,
    "decode.lm_weight": 0.3,
    "decode.ctc_weight": 0.5,
    "decode.coverage_weight": 0.0,
    "decode.end_threshold": 0.0,
}

PRESETS = {
    "small": {
        **_QUICK,
        "data.buckets": 3,
        "model.tokens": "unigram",
        "model.vocabulary": 100,
        "model.blank_share": 0.9,
        "model.conv_channels": (16, 32),
        "model.rnn_layers": 2,
        "model.rnn_width": 128,
        "model.dense_width": 128,
        "model.decoder_width": 128,
        "model.attention_width": 64,
        "model.dropout": 0.1,
        "augment.speed": True,
        "augment.speeds": (90, 95, 100, 105, 110),
        "augment.time_drop": True,
        "augment.time_drop_count": (1, 3),
        "augment.time_drop_frames": (1, 14),
        "augment.freq_drop": True,
        "augment.freq_drop_count": (2, 2),
        "augment.freq_drop_bins": (1, 9),
        "train.rows_per_update": None,
        "train.seconds_per_update": 20.0,
        "train.steps": 4000,
        "train.decay_steps": 4000,
        "train.warmup_steps": 300,
        "train.learning_rate": 2e-3,
        "train.weight_decay": 0.05,
        "train.eval_every": 500,
    },
    "demo": {
        **_QUICK,
        "data.buckets": 1,
        "model.conv_channels": (8, 16),
        "model.rnn_layers": 1,
        "model.rnn_width": 96,
        "model.dense_width": 96,
        "model.decoder_width": 96,
        "model.attention_width": 32,
        "model.dropout": 0.0,
        "train.rows_per_update": 6,
        "train.steps": 400,
        "train.decay_steps": 400,
        "train.warmup_steps": 20,
        "train.learning_rate": 6e-3,
        "train.log_every": 50,
        "train.eval_every": 100,
    },
}
