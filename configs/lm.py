"""An LSTM language model. Without a preset, the values are those of SpeechBrain's template.

`data.train` is text files with one sentence a line, manifests, or LibriSpeech's folders.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.lm:LanguageModelling"
    config.seed = 2602
    config.tokenizer = placeholder(str)  # A run or a .model file. By default, that of `init_from`.

    config.data.max_tokens = 512  # Longer sentences are split.

    model = config.model
    model.tokens = "unigram"  # Or "bpe" or "characters". Learned if there is no tokenizer to take.
    model.vocabulary = 1000  # The most pieces that it may learn.
    model.embedding = 256
    model.layers = 2
    model.width = 512
    model.dense_width = 0  # Of a block between the LSTM and the output. 0 leaves it out.
    model.dropout = 0.0

    train = config.train
    train.epochs = 20
    train.rows_per_update = 80
    train.tokens_per_device = placeholder(int)  # It decides memory. By default, what fits.
    train.schedule = "newbob"
    train.betas = (0.9, 0.98)
    train.epsilon = 1e-9
    return config


_QUICK = {
    "model.tokens": "characters",
    "model.embedding": 32,
    "model.layers": 1,
    "train.rows_per_update": 32,
    "train.learning_rate": 5e-3,
    "train.anneal_factor": 0.5,
}

PRESETS = {
    # The size of the model that SpeechBrain's recogniser decodes with.
    "decoding": {"model.embedding": 128, "model.width": 2048, "model.dense_width": 512},
    "small": {
        **_QUICK,
        "data.buckets": 3,
        "model.tokens": "unigram",
        "model.vocabulary": 100,
        "model.width": 192,
        "model.dropout": 0.2,
        "train.steps": 10_000,
        "train.eval_every": 100,
    },
    "demo": {
        **_QUICK,
        "data.buckets": 1,
        "model.width": 96,
        "train.steps": 200,
        "train.epochs": 1000,
        "train.log_every": 50,
        "train.eval_every": 50,
    },
}
