"""Fine-tuning with CTC. Without a preset, the values are those of SpeechBrain's recipe."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.ctc:CTC"
    config.tokenizer = placeholder(str)  # A run or a SentencePiece model, in place of model.tokens.

    model = config.model
    defaults.add_conformer(model)
    defaults.add_chunks(model, probability=None)  # 0.6 if the features are causal, else 0.
    model.freeze = "nothing"  # Or "front_end", "encoder", or "auto": a pretrained front end.
    model.head_layers = 3
    model.head_width = 1280
    model.head_dropout = 0.15
    model.blank_share = 0.0  # Above 0, the probability that the blank starts at.
    model.tokens = "characters"  # Or SentencePiece's "unigram" or "bpe", learned from data.train.
    model.vocabulary = 256  # The most pieces that SentencePiece may learn.

    augment = config.augment
    augment.keep_originals = True
    augment.speed = augment.drop_freq = augment.drop_chunk = True
    augment.drop_chunk_count = (1, 5)

    train = config.train
    train.epochs = 30
    train.rows_per_update = 6
    train.schedule = "newbob"
    train.learning_rate, train.anneal_factor = 3e-4, 0.5
    train.encoder_learning_rate, train.encoder_anneal_factor = 5e-5, 0.7
    train.weight_decay = 1e-3
    train.checkpoint_minutes = 25.0

    # For the test, `evaluate` and `transcribe`. Validation is greedy.
    config.decode = decode = ConfigDict()
    decode.beam = 200  # 1 is greedy.
    decode.beam_prune = -10.0  # Drops hypotheses so far below the best.
    decode.token_prune = -5.0  # Ignores tokens of a lower log-probability.
    decode.ngram = placeholder(str)  # An ARPA model of words, which the run keeps a copy of.
    decode.lm_weight = 0.8
    decode.word_bonus = 1.2  # Added for each word, with an n-gram model.
    return config


_QUICK = {
    "model.head_layers": 1,
    "model.head_width": 256,
    "augment.keep_originals": False,
    "augment.drop_freq": False,
    "augment.drop_chunk": False,
    "augment.time_drop": True,
    "augment.freq_drop": True,
    "train.epochs": 1000,
    "train.schedule": "linear",
    "train.final_share": 0.02,
    "train.betas": (0.9, 0.98),
    "decode.beam": 1,
}

PRESETS = {
    "small": {
        **defaults.SMALL_CONFORMER,
        **_QUICK,
        "data.buckets": 4,
        "model.freeze": "auto",
        "model.tokens": "unigram",
        "model.vocabulary": 128,
        "model.blank_share": 0.9,
        "augment.speeds": (90, 95, 100, 105, 110),
        "augment.freq_drop_count": (2, 2),
        "augment.freq_drop_bins": (1, 15),
        "augment.time_drop_count": (1, 3),
        "augment.time_drop_frames": (1, 14),
        "train.rows_per_update": None,
        "train.seconds_per_update": 20.0,
        "train.steps": 3600,
        "train.decay_steps": 3600,
        "train.warmup_steps": 300,
        "train.learning_rate": 2e-3,
        "train.encoder_learning_rate": 8e-4,
        "train.weight_decay": 0.05,
        "train.eval_every": 400,
    },
    "demo": {
        **defaults.DEMO_CONFORMER,
        **_QUICK,
        "data.buckets": 1,
        "model.blank_share": 0.5,
        "train.steps": 300,
        "train.decay_steps": 300,
        "train.warmup_steps": 30,
        "train.learning_rate": 4e-3,
        "train.encoder_learning_rate": 4e-3,
        "train.log_every": 50,
        "train.eval_every": 100,
    },
    "streaming": defaults.CAUSAL_FEATURES,
}
