"""The enhancer against SpeechBrain's enhancement template and its `SpectralMaskEnhancement`."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.audio.stft import STFT
from bestrq_jax.torch_compat.converter import Converter, Export, Found
from bestrq_jax.torch_compat.document import Document
from bestrq_jax.torch_compat.recurrent import lstm
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Shaped, Table, by_file, common_size, linear

_SPECTRUM = """\
sample_rate: {sample_rate:d}
n_fft: {window:d}
win_length: {window_ms:f}
hop_length: {hop_ms:f}

compute_stft: !new:speechbrain.processing.features.STFT
  sample_rate: !ref <sample_rate>
  n_fft: !ref <n_fft>
  win_length: !ref <win_length>
  hop_length: !ref <hop_length>

compute_istft: !new:speechbrain.processing.features.ISTFT
  sample_rate: !ref <sample_rate>
  n_fft: !ref <n_fft>
  win_length: !ref <win_length>
  hop_length: !ref <hop_length>

spectral_magnitude: !name:speechbrain.processing.features.spectral_magnitude
  power: 0.5

resynth: !name:speechbrain.processing.signal_processing.resynthesize
  stft: !ref <compute_stft>
  istft: !ref <compute_istft>
  normalize_wavs: false  # Keeps the input's level.

# From (batch, frames, bins) features to a mask. It ignores lengths, so padding changes it.
layers: !new:speechbrain.nnet.containers.LengthsCapableSequential
"""
_LAYER = """\
  "{lstm:d}": !new:torch.nn.LSTM
    input_size: {inputs:d}
    hidden_size: {width:d}
    bidirectional: true
    batch_first: true
  "{linear:d}": !new:torch.nn.Linear
    in_features: {both_ways:d}
    out_features: {outputs:d}
"""
_MODULES = """\
  relu: !new:torch.nn.ReLU

# Gives the weights the names that they have in the template.
model: !new:torch.nn.ModuleDict
  modules:
    layers: !ref <layers>

modules:
  enhance_model: !ref <layers>
"""
# SpeechBrain's defaults for its STFT, which are the values that ours reproduces.
_FIXED = {
    "sample_rate": SAMPLE_RATE,
    "window_fn": "hamming_window",
    "normalized_stft": False,
    "center": True,
    "pad_mode": "constant",
    "onesided": True,
}


class EnhancerConverter(Converter):
    def table(self, config: ConfigDict) -> Table:
        pairs = []
        for index in range(config.model.layers):
            pairs += lstm(f"lstms.{index}", f"model.layers.{2 * index}", bidirectional=True)
            pairs += linear(f"linears.{index}", f"model.layers.{2 * index + 1}")
        return Table(pairs)

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        options = config.model
        stft = STFT.of(options.window_ms, options.hop_ms)
        text = _SPECTRUM.format(sample_rate=SAMPLE_RATE, window=stft.window, **options)
        sizes = [stft.bins, *[options.projection] * (options.layers - 1), stft.bins]
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            text += _LAYER.format(
                lstm=2 * index,
                linear=2 * index + 1,
                inputs=inputs,
                width=options.width,
                both_ways=2 * options.width,
                outputs=outputs,
            )
        states = by_file(self.table(config).to_torch(weights))
        note = "speechbrain.inference.SpectralMaskEnhancement.from_hparams loads the folder."
        return Export(states, text + _MODULES, {"model": "model"}, notes=[note])

    def read(self, origin: Source, assets: Path) -> Found:
        tensors, source = origin.tensors("model", "enhance_model"), str(origin.folder)
        hidden = [key for key in tensors if re.fullmatch(r"model\.layers\.\d+\.weight_hh_l0", key)]
        width = common_size(tensors, hidden or ["model.layers.0.weight_hh_l0"], 1, source)
        sizes = {"model.layers": len(hidden), "model.width": width}
        if between := [f"model.layers.{2 * index - 1}.weight" for index in range(1, len(hidden))]:
            sizes["model.projection"] = common_size(tensors, between, 0, source)
        return Found(tensors, sizes)

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        document = Document(hyperparams)
        document.require({"STFT": {name: (value, (value,)) for name, value in _FIXED.items()}})
        return document.framing("STFT")
