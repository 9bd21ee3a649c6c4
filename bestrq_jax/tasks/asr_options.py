"""The recogniser's config: its checks, the values that follow from others, and its parts."""

import math
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from bestrq_jax.errors import UserError
from bestrq_jax.models import crdnn, seq2seq
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.seq2seq import Search, Seq2Seq
from bestrq_jax.tasks import checks, encoders, vocabulary

ENCODER_KEYS = ("model.encoder", *encoders.KEYS)
KEYS = tuple(
    dict.fromkeys([*ENCODER_KEYS, *(f"model.{key}" for key in (*crdnn.SIZES, *seq2seq.SIZES))])
)

_ENCODER_SHARE_OF_RATE = 0.4
_WIDEST_BEAM = 1000


def settle(config: ConfigDict) -> None:
    """Checks the config, and gives a pretrained Conformer a lower rate of its own."""

    def require(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "model", names)

    model, train = config.model, config.train
    vocabulary.check(config)
    _check_search(config)
    require(checks.one_of("crdnn", "conformer"), "encoder")
    require(checks.one_of(*encoders.FROZEN), "freeze")
    require(checks.POSITIVE, "embedding decoder_width attention_width location_channels")
    require(checks.NOT_NEGATIVE, "location_radius ctc_epochs")
    require(checks.BELOW_ONE, "dropout label_smoothing ctc_weight blank_share")
    if config.decode.ctc_weight and not (model.ctc_weight and model.ctc_epochs):
        raise UserError("this model is trained without CTC, so decode.ctc_weight must be 0.")
    if model.encoder == "conformer":
        encoders.check(config)
        if config.init_from and train.encoder_learning_rate is None:
            train.encoder_learning_rate = _ENCODER_SHARE_OF_RATE * train.learning_rate
        return
    require(checks.POSITIVE, "mels rnn_layers rnn_width")
    require(checks.POSITIVE if model.dense_layers else checks.NOT_NEGATIVE, "dense_width")
    require(checks.NOT_NEGATIVE, "dense_layers")
    require(checks.Rule("numbers above 0", lambda sizes: min(sizes) > 0), "conv_channels")
    require(checks.ONE_OR_MORE, "window_ms hop_ms")
    require(checks.Rule("peak, for a CRDNN", "peak".__eq__), "floor")
    require(checks.Rule("4, for a CRDNN", lambda by: by == 4), "subsampling")
    require(checks.one_of("utterance", "fixed"), "normalisation")
    require(checks.Rule("nothing or front_end, for a CRDNN", "encoder".__ne__), "freeze")


def _check_search(config: ConfigDict) -> None:
    def require(wanted: str, holds: Any, names: str) -> None:
        rule = checks.Rule(wanted, lambda value: math.isfinite(value) and holds(value))
        checks.require(config, rule, "decode", names)

    beams = range(1, _WIDEST_BEAM + 1)
    require(f"a whole number from 1 to {_WIDEST_BEAM}", beams.__contains__, "beam valid_beam")
    require(*checks.POSITIVE, "temperature lm_temperature")
    require(*checks.NOT_NEGATIVE, "lm_weight coverage_weight max_shift")
    require(*checks.BELOW_ONE, "ctc_weight")
    # Log-probabilities are negative, so at 1 or less no sentence could ever end.
    require("above 1, or 0 for none", lambda value: value == 0 or value > 1, "end_threshold")


def search_of(config: ConfigDict, *, final: bool, n_best: int = 1) -> Search:
    decode = config.decode
    always = ("temperature", "lm_weight", "lm_temperature")
    optional = ("end_threshold", "max_shift", "coverage_weight", "ctc_weight")
    return Search(
        beam=int(decode.beam if final else decode.valid_beam),
        n_best=n_best,
        **{key: float(decode[key]) for key in always},
        **{key: float(decode[key]) or None for key in optional},  # type: ignore[arg-type]
    )


def build(config: ConfigDict, tokens: int, rngs: nnx.Rngs, dtype: DTypeLike) -> Seq2Seq:
    options = config.model
    common: dict[str, Any] = {"dtype": dtype, "init": Initialiser(jax.random.bits(rngs.params()))}
    encoder: crdnn.CRDNN | SpeechEncoder
    if options.encoder == "conformer":
        encoder = SpeechEncoder(**encoders.options_of(config), **common)
    else:
        keys = (*crdnn.SIZES, "window_ms", "hop_ms", "normalisation", "dropout")
        encoder = crdnn.CRDNN(**{key: options[key] for key in keys}, **common)
    sizes = {key: options[key] for key in (*seq2seq.SIZES, "dropout", "blank_share")}
    return Seq2Seq(encoder=encoder, vocabulary=tokens, **sizes, **common)
