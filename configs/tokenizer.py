"""A SentencePiece tokenizer. Without a preset, the values are those of SpeechBrain's template.

`data.train` is text files with one sentence a line, manifests, or LibriSpeech's folders.
"""

from ml_collections import ConfigDict

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.vocabulary:Vocabulary"

    model = config.model
    model.tokens = "unigram"  # Or "bpe", or "characters".
    model.vocabulary = 1000  # Token 0 included. For "characters", only an upper bound.
    model.coverage = 1.0  # The share of the text whose characters get a token.
    model.max_piece_length = 10

    config.train.rows_per_update = 1  # Every config has an update size. Nothing here reads it.
    return config


PRESETS = {
    "small": {"model.vocabulary": 100},  # For a few hours of speech or less.
    "demo": {"model.tokens": "unigram", "model.vocabulary": 64},
}
