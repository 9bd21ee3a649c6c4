"""The name tables of the recogniser and of the language models, against SpeechBrain's templates.

Both take `sizes`: the keyword arguments that built the model, of which they read the counts of
layers.
"""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from bestrq_jax.torch_compat import normaliser
from bestrq_jax.torch_compat.conformer import encoder_table
from bestrq_jax.torch_compat.recurrent import batch_norm, batches_tracked, gates, lstm
from bestrq_jax.torch_compat.table import (
    Arrays,
    Layout,
    Pair,
    Table,
    common_size,
    layer_norm,
    linear,
    under,
)

# SpeechBrain convolves over (frequency, time), and we over (time, frequency).
_CONV_2D = Layout((3, 2, 1, 0))
_ROW = Layout(None, lambda shape: (1, *shape))
_FILTERS = Layout((1, 0), lambda shape: (shape[0], 1, shape[1]))

ENCODER = "model.0"
_CNN, _RNN, _DNN = "model.0.CNN.block_{}", "model.0.RNN.rnn", "model.0.DNN.block_{}"

_AFTER_THE_ENCODER = [
    Pair("embedding", "model.1.Embedding.weight"),
    *under(
        "decoder",
        "model.2",
        *linear("output", "proj"),
        *linear("key", "attn.mlp_enc"),
        *linear("query", "attn.mlp_dec"),
        Pair("energy", "attn.mlp_attn.weight", _ROW),
        Pair("filters", "attn.conv_loc.weight", _FILTERS),
        *linear("location", "attn.mlp_loc"),
        *linear("context", "attn.mlp_out"),
        *gates("cell", "rnn.rnn_cells.0"),
    ),
    *linear("ctc_head", "model.3.w"),
    *linear("head", "model.4.w"),
]


def crdnn_recogniser(sizes: Mapping[str, Any]) -> Table:
    """The files `model` and `normalizer` of a `Seq2Seq`. `sizes` are its `CRDNN`'s."""
    pairs = []
    for block, place in itertools.product(range(len(sizes["conv_channels"])), range(2)):
        ours, theirs = f"encoder.blocks.{block}.{place}", _CNN.format(block)
        pairs += linear(ours, f"{theirs}.conv_{place + 1}.conv", _CONV_2D)
        pairs += layer_norm(f"{ours}.norm", f"{theirs}.norm_{place + 1}.norm")
    pairs += lstm("encoder.rnn", _RNN, layers=sizes["rnn_layers"], bidirectional=True)
    blocks = [_DNN.format(block) for block in range(sizes["dense_layers"])]
    for index, theirs in enumerate(blocks):
        dense = *linear("linear", "linear.w"), *batch_norm("norm", "norm.norm")
        pairs += under(f"encoder.dense.{index}", theirs, *dense)
    counts = [batches_tracked(f"{theirs}.norm.norm") for theirs in blocks]
    return Table([*pairs, *_AFTER_THE_ENCODER, *normaliser.PAIRS], counts)


def conformer_recogniser() -> Table:
    """The same with a `SpeechEncoder`: in the CRDNN's place is pretraining's whole `model`."""
    return encoder_table(ENCODER, *_AFTER_THE_ENCODER)


def language_model(sizes: Mapping[str, Any], *, file: str = "lm", template: bool = False) -> Table:
    """Against SpeechBrain's `RNNLM`, or the class of its `template`, which has no dense block."""
    pairs = [
        Pair("embedding", f"{file}.embedding.Embedding.weight"),
        *lstm("rnn", _lm_rnn(file, template), layers=sizes["layers"]),
    ]
    if sizes["dense_width"]:
        pairs += linear("dense", f"{file}.dnn.linear.w")
        pairs += layer_norm("norm", f"{file}.dnn.norm.norm")
    return Table([*pairs, *linear("head", f"{file}.out.w")])


def recogniser_sizes(tensors: Arrays, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments of the `CRDNN` and the `Seq2Seq` that `tensors` belong to."""
    size = partial(_size, tensors, source)
    norms = _numbered(tensors, f"{_CNN}.norm_1.norm.weight")
    dense = _numbered(tensors, f"{_DNN}.linear.w.weight")
    encoder = {
        "mels": size(0, *(f"{_CNN.format(0)}.norm_{place}.norm.weight" for place in (1, 2))),
        "conv_channels": tuple(size(1, key, key.replace("norm_1", "norm_2")) for key in norms),
        "rnn_layers": len(_numbered(tensors, f"{_RNN}.weight_hh_l{{}}")),
        "rnn_width": size(1, f"{_RNN}.weight_hh_l0", f"{_RNN}.weight_hh_l0_reverse"),
        "dense_layers": len(dense),
        "dense_width": size(0, *dense) if dense else 0,
    }
    return encoder, decoder_sizes(tensors, source)


def decoder_sizes(tensors: Arrays, source: str) -> dict[str, Any]:
    size, attention = partial(_size, tensors, source), "model.2.attn"
    return {
        "vocabulary": size(0, "model.1.Embedding.weight", "model.3.w.bias", "model.4.w.bias"),
        "embedding": size(1, "model.1.Embedding.weight"),
        "decoder_width": size(1, f"{attention}.mlp_dec.weight", "model.4.w.weight"),
        "attention_width": size(0, f"{attention}.mlp_enc.bias", f"{attention}.mlp_dec.bias"),
        "location_channels": size(0, f"{attention}.conv_loc.weight"),
        "location_radius": size(2, f"{attention}.conv_loc.weight") // 2,
    }


def is_template(tensors: Arrays, *, file: str = "lm") -> bool:
    """Which of the two classes wrote a language model's `tensors`."""
    return f"{_lm_rnn(file, True)}.weight_hh_l0" in tensors


def language_model_sizes(tensors: Arrays, source: str, *, file: str = "lm") -> dict[str, Any]:
    """The keyword arguments of the `LanguageModel` that `tensors` belong to, of either class."""
    size, rnn = partial(_size, tensors, source), _lm_rnn(file, is_template(tensors, file=file))
    embedding, dense = f"{file}.embedding.Embedding.weight", f"{file}.dnn.linear.w.weight"
    return {
        "vocabulary": size(0, embedding, f"{file}.out.w.bias"),
        "embedding": size(1, embedding, f"{rnn}.weight_ih_l0"),
        "layers": len(_numbered(tensors, f"{rnn}.weight_hh_l{{}}")),
        "width": size(1, f"{rnn}.weight_hh_l0"),
        "dense_width": size(0, dense) if dense in tensors else 0,
    }


def _lm_rnn(file: str, template: bool) -> str:
    return f"{file}.rnn" if template else f"{file}.rnn.rnn"


def _size(tensors: Arrays, source: str, axis: int, *keys: str) -> int:
    return common_size(tensors, keys, axis, source)


def _numbered(tensors: Arrays, key: str) -> list[str]:
    return list(itertools.takewhile(tensors.__contains__, map(key.format, itertools.count())))
