"""The speech encoder against the modules of SpeechBrain's recipe, for any model that holds it."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.errors import UserError
from bestrq_jax.models.attention import frequencies, sinusoids
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.torch_compat import files, normaliser
from bestrq_jax.torch_compat.converter import Converter
from bestrq_jax.torch_compat.settings import read_settings
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import (
    LAYER,
    TRANSPOSED,
    Arrays,
    Constant,
    Layout,
    Pair,
    Shaped,
    Table,
    by_file,
    common_size,
    describe,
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

_TRANSFORMER = "1.transformer"
_LAYERS = f"{_TRANSFORMER}.encoder.layers"
_FREQUENCIES = f"{_TRANSFORMER}.positional_encoding.inv_freq"
_DECODER_POSITIONS = 2500

_RECIPE = {"model.subsampling": SUBSAMPLING, "model.positions": "relative"}

IMPORTED_BUFFERS = "imported_buffers.safetensors"
"""In an imported run's assets: what its weights do not hold to the last bit."""


def _conv_block(ours: str, index: int) -> list[Pair]:
    theirs = f"0.convblock_{index}.convs"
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


def encoder_table(where: str, *others: Pair) -> Table:
    """The encoder, under a key such as its file's name, and then the model's `others`."""
    pairs = [
        *_conv_block("front_end.first", 0),
        *_conv_block("front_end.second", 1),
        *under("conformer.layers", f"{_LAYERS}.{LAYER}", *_LAYER),
        *layer_norm("conformer.norm", f"{_TRANSFORMER}.encoder.norm.norm"),
        *linear("projection", f"{_TRANSFORMER}.custom_src_module.layers.0.w"),
    ]
    constants = [
        Constant(f"{where}.{_FREQUENCIES}", lambda weights: frequencies(_width(weights))),
        # Nothing reads it, but a strict load asks for it.
        Constant(
            f"{where}.{_TRANSFORMER}.positional_encoding_decoder.pe",
            lambda weights: np.array(sinusoids(_DECODER_POSITIONS, _width(weights)))[None],
        ),
    ]
    return Table([*under("encoder", where, *pairs), *others, *normaliser.PAIRS], constants)


def encoder_sizes(tensors: Arrays, where: str, source: str) -> dict[str, Any]:
    """The config's sizes, by key, of the encoder whose keys start with `where`."""
    numbered = re.compile(rf"{where}\.{_LAYERS}\.(\d+)\.")
    indices = {found[1] for key in tensors if (found := numbered.match(key))}

    def size(axis: int, *keys: str) -> int:
        each = [key.format(layer=layer) for layer in sorted(indices) or [0] for key in keys]
        return common_size(tensors, each, axis, source)

    def both(module: str) -> tuple[str, str]:
        return f"{module}.weight", f"{module}.bias"

    norms = [both(f"{where}.0.convblock_{block}.convs.norm_0.norm") for block in range(2)]
    layer = f"{where}.{_LAYERS}.{LAYER}"
    return _RECIPE | {
        "model.mels": SUBSAMPLING * size(0, *norms[1]),
        "model.conv_channels": (size(1, *norms[0]), size(1, *norms[1])),
        "model.layers": len(indices),
        "model.width": size(0, *both(f"{layer}.norm1.norm")),
        "model.heads": size(1, f"{layer}.mha_layer.pos_bias_u", f"{layer}.mha_layer.pos_bias_v"),
        "model.ffn": size(0, *both(f"{layer}.ffn_module1.1.ffn.0")),
        "model.kernel": size(2, f"{layer}.convolution_module.conv.weight"),
    }


class ConformerConverter(Converter):
    """For a model whose table is an `encoder_table`."""

    def unbuildable(self, config: ConfigDict) -> list[str]:
        return [f"{key}={config[key]}" for key in _RECIPE if config[key] != _RECIPE[key]]

    def states(self, config: ConfigDict, weights: Shaped, assets: Path) -> dict[str, dict]:
        """With both of the normaliser's files."""
        kept = assets / IMPORTED_BUFFERS
        imported = files.read(kept) if kept.exists() else {}
        count = imported.pop(normaliser.COUNT, None)
        states = by_file(self.table(config).to_torch(weights) | imported)
        fixed = config.model.normalisation == "fixed"
        ours = states[normaliser.PRETRAINING_FILE]
        return states | normaliser.states(ours, fixed=fixed, imported_count=count)

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        return read_settings(hyperparams)

    def weights(
        self, tensors: Arrays, config: ConfigDict, shapes: Shaped, origin: Source, assets: Path
    ) -> Arrays:
        """Also keeps what an export needs to give `tensors` back bit for bit."""
        tensors = normaliser.with_statistics(tensors, config.model.mels)
        weights = super().weights(tensors, config, shapes, origin, assets)
        constants = self.table(config).constants
        key, ours = constants[0].theirs, constants[0].make(weights)
        if not np.allclose(tensors[key], ours, rtol=1e-2, atol=0):
            raise UserError(
                f"{origin.folder}: {describe(key)} holds other frequencies than the recipe's,"
                " so the weights would give other results here."
            )
        # Frequencies that were rounded to half precision would make an export differ from the run.
        exact = np.allclose(tensors[key], ours, rtol=1e-5, atol=0)
        keys = [constant.theirs for constant in constants if exact]
        if tensors[normaliser.COUNT]:
            keys.append(normaliser.COUNT)
        buffers = {key: tensors[key] for key in keys}
        (assets / IMPORTED_BUFFERS).write_bytes(files.encode(buffers, files.SAFETENSORS))
        return weights
