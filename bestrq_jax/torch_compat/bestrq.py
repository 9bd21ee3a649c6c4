"""BEST-RQ against the modules and files of SpeechBrain's recipe."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.console import warn
from bestrq_jax.torch_compat import hyperparams, normaliser
from bestrq_jax.torch_compat.conformer import ConformerConverter, encoder_sizes, encoder_table
from bestrq_jax.torch_compat.converter import Export, Found
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Pair, Shaped, Table, common_size, linear

TABLE = encoder_table(
    "model",
    *linear("head", "linear.w"),
    Pair("quantizer.projection", "quantizer.P"),
    Pair("quantizer.codebook", "quantizer.CB"),
)

_MODULES = """
model: !ref <pt_model>

Quantizer: !new:speechbrain.nnet.quantisers.RandomProjectionQuantizer
  input_dim: {stacked:d}
  cb_dim: {code_size:d}
  cb_vocab: {codes:d}

linear: !new:speechbrain.nnet.linear.Linear
  input_size: !ref <d_model>
  n_neurons: {codes:d}

# From (batch, samples) audio and its relative lengths to (batch, frames, d_model).
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
  compute_features: !ref <compute_features>
  normalize: !ref <normalize>
  CNN: !ref <CNN>
  wrapper: !ref <wrapper>

modules:
  compute_features: !ref <compute_features>
  normalize: !ref <normalize>
  CNN: !ref <CNN>
  wrapper: !ref <wrapper>
  Quantizer: !ref <Quantizer>
  linear: !ref <linear>
  encoder: !ref <encoder>
"""
_LOADABLES = {
    "model": "model",
    "linear": "linear",
    "quantizer": "Quantizer",
    "normalize": "normalize",
}


def _first_codebook(weights: Shaped, count: int) -> Arrays:
    axes = {"head.kernel": 1, "head.bias": 0, "quantizer.projection": 0, "quantizer.codebook": 0}
    return {name: np.split(np.asarray(weights[name]), count, axes[name])[0] for name in axes}


class BestRQConverter(ConformerConverter):
    resumable = True

    def table(self, config: ConfigDict) -> Table:
        return TABLE

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        if not weights["encoder.normaliser.frames"]:
            warn("this run has no corpus statistics yet, so only norm_type: sentence normalises.")
        options = config.model.to_dict()
        text, notes = hyperparams.render(options, _MODULES), hyperparams.describe_features(options)
        if (count := options["codebooks"]) > 1:
            weights = {**weights, **_first_codebook(weights, count)}
            notes = [*notes, f"The recipe has one codebook, so this has the first of {count}."]
        return Export(self.states(config, weights, assets), text, _LOADABLES, notes=notes)

    def read(self, origin: Source, assets: Path) -> Found:
        tensors = origin.tensors("model") | origin.tensors("linear") | origin.tensors("quantizer")
        source = str(origin.folder)
        sizes = encoder_sizes(tensors, "model", source) | {
            "model.codebooks": 1,
            "model.codes": common_size(tensors, ["quantizer.CB", "linear.w.bias"], 0, source),
            "model.code_size": common_size(tensors, ["quantizer.CB", "quantizer.P"], 1, source),
        }
        return Found(tensors | normaliser.read(origin), sizes)
