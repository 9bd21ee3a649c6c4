"""The name table of BEST-RQ, against the modules of SpeechBrain's recipe."""

import re
from typing import Any

import numpy as np

from bestrq_jax.models.attention import frequencies, sinusoids
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.torch_compat.table import (
    LAYER,
    TRANSPOSED,
    Arrays,
    Constant,
    Layout,
    Pair,
    Shaped,
    Table,
    common_size,
    layer_norm,
    linear,
    under,
)

# SpeechBrain convolves over (frequency, time), and we over (time, frequency).
_CONV_2D = Layout((3, 2, 1, 0))
_POINTWISE = Layout((1, 0), lambda shape: (*shape, 1))
_DEPTHWISE = Layout((1, 0), lambda shape: (shape[0], 1, shape[1]))
# Stored as (size, heads) but read as (heads, size), without moving an element.
_HEAD_BIAS = Layout(None, lambda shape: shape[::-1])

_TRANSFORMER = "model.1.transformer"
_LAYERS = f"{_TRANSFORMER}.encoder.layers"
_DECODER_POSITIONS = 2500

FREQUENCIES = f"{_TRANSFORMER}.positional_encoding.inv_freq"


def _conv_block(ours: str, index: int) -> list[Pair]:
    theirs = f"model.0.convblock_{index}.convs"
    return [
        *linear(ours, f"{theirs}.conv_0.conv", _CONV_2D),
        *layer_norm(f"{ours}.norm", f"{theirs}.norm_0.norm"),
    ]


def _feed_forward(ours: str, theirs: str) -> list[Pair]:
    pairs = [*layer_norm("norm", "0"), *linear("expand", "1.ffn.0"), *linear("contract", "1.ffn.3")]
    return under(ours, theirs, *pairs)


def _width(weights: Shaped) -> int:
    return int(weights["encoder.projection.bias"].shape[0])


_LAYER = [
    *under(
        "attention",
        "mha_layer",
        Pair("qkv.kernel", "in_proj_weight", TRANSPOSED),
        Pair("content_bias", "pos_bias_u", _HEAD_BIAS),
        Pair("position_bias", "pos_bias_v", _HEAD_BIAS),
        *linear("output", "out_proj"),
        Pair("position.kernel", "linear_pos.weight", TRANSPOSED),
    ),
    *under(
        "convolution",
        "convolution_module",
        *layer_norm("norm", "layer_norm"),
        *linear("expand", "bottleneck.0", _POINTWISE),
        Pair("kernel", "conv.weight", _DEPTHWISE),
        Pair("bias", "conv.bias"),
        *layer_norm("inner_norm", "after_conv.0"),
        *linear("output", "after_conv.2"),
    ),
    *_feed_forward("first_ffn", "ffn_module1"),
    *_feed_forward("second_ffn", "ffn_module2"),
    *layer_norm("attention_norm", "norm1.norm"),
    *layer_norm("norm", "norm2.norm"),
]

TABLE = Table(
    [
        *_conv_block("encoder.front_end.first", 0),
        *_conv_block("encoder.front_end.second", 1),
        *under("encoder.conformer.layers", f"{_LAYERS}.{LAYER}", *_LAYER),
        *layer_norm("encoder.conformer.norm", f"{_TRANSFORMER}.encoder.norm.norm"),
        *linear("encoder.projection", f"{_TRANSFORMER}.custom_src_module.layers.0.w"),
        *linear("head", "linear.w"),
        Pair("quantizer.projection", "quantizer.P"),
        Pair("quantizer.codebook", "quantizer.CB"),
        Pair("encoder.normaliser.frames", "normalizer.count"),
        Pair("encoder.normaliser.mean", "normalizer.glob_mean"),
        Pair("encoder.normaliser.std", "normalizer.glob_std"),
    ],
    [
        Constant(FREQUENCIES, lambda weights: frequencies(_width(weights))),
        # Nothing reads it, but a strict load asks for it.
        Constant(
            f"{_TRANSFORMER}.positional_encoding_decoder.pe",
            lambda weights: np.array(sinusoids(_DECODER_POSITIONS, _width(weights)))[None],
        ),
    ],
)


def sizes_of(tensors: Arrays, source: str) -> dict[str, Any]:
    """The config's sizes, by key, of the model that `tensors` belong to."""
    indices = {found[1] for key in tensors if (found := re.match(rf"{_LAYERS}\.(\d+)\.", key))}

    def size(axis: int, *keys: str) -> int:
        each = [key.format(layer=layer) for layer in sorted(indices) or [0] for key in keys]
        return common_size(tensors, each, axis, source)

    def both(module: str) -> tuple[str, str]:
        return f"{module}.weight", f"{module}.bias"

    norms = [both(f"model.0.convblock_{block}.convs.norm_0.norm") for block in range(2)]
    layer = f"{_LAYERS}.{LAYER}"
    return {
        "model.mels": SUBSAMPLING * size(0, *norms[1]),
        "model.conv_channels": (size(1, *norms[0]), size(1, *norms[1])),
        "model.layers": len(indices),
        "model.width": size(0, *both(f"{layer}.norm1.norm")),
        "model.heads": size(1, f"{layer}.mha_layer.pos_bias_u", f"{layer}.mha_layer.pos_bias_v"),
        "model.ffn": size(0, *both(f"{layer}.ffn_module1.1.ffn.0")),
        "model.kernel": size(2, f"{layer}.convolution_module.conv.weight"),
        "model.codes": size(0, "quantizer.CB", "linear.w.bias"),
        "model.code_size": size(1, "quantizer.CB", "quantizer.P"),
    }
