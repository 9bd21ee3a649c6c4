"""Tiny runs of the three stages, on the language of tones."""

from tests.support import train_tiny

TINY_LM = {
    "data.buckets": 1,
    "model.embedding": 4,
    "model.layers": 1,
    "model.width": 12,
    "model.dense_width": 6,
    "model.dropout": 0.1,
    "model.tokens": "characters",
    "train.rows_per_update": 10,
    "train.learning_rate": 0.03,
    "train.steps": 18,
    "train.log_every": 6,
}
TINY_DECODER = {
    "model.embedding": 6,
    "model.decoder_width": 24,
    "model.attention_width": 12,
    "model.location_channels": 2,
    "model.location_radius": 6,
    "train.learning_rate": 0.01,
    "train.steps": 200,
    "train.decay_steps": 200,
    "train.eval_every": 200,
    "decode.beam": 3,
    "decode.valid_beam": 3,
    "decode.coverage_weight": 0.5,
    "decode.end_threshold": 3,
}
TINY_ASR = TINY_DECODER | {
    "model.mels": 8,
    "model.conv_channels": "4",
    "model.rnn_width": 12,
    "model.dense_width": 16,
    "model.normalisation": "fixed",
}


def train_tokenizer(workdir, text, overrides=()):
    return train_tiny(workdir, text, overrides, "", {"model.tokens": "characters"}, "tokenizer")


def train_lm(workdir, text, overrides=()):
    return train_tiny(workdir, text, overrides, "", TINY_LM, "lm")


def train_asr(workdir, tones, overrides=(), base=TINY_ASR):
    values = {"data.valid": tones / "valid.csv", **dict(overrides)}
    return train_tiny(workdir, tones / "train.csv", values, "demo", base, "asr")
