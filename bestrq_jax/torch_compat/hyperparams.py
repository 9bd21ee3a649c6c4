"""The `hyperparams.yaml` that builds SpeechBrain's modules for an exported speech encoder."""

from collections.abc import Mapping
from typing import Any

from bestrq_jax.audio.features import FIXED_FLOOR_DB, RANGE_DB, Filterbank
from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.models.encoder import make_filterbank
from bestrq_jax.models.front_end import SUBSAMPLING

FILE = "hyperparams.yaml"
FIXED_FLOOR_POWER = 10 ** (FIXED_FLOOR_DB / 10)

_FEATURES = """\
sample_rate: {sample_rate}
n_mels: {mels:d}
n_fft: {window:d}
d_model: {width:d}
dropout: {dropout:f}

compute_features: !new:speechbrain.lobes.features.Fbank
  sample_rate: !ref <sample_rate>
  n_mels: !ref <n_mels>
  n_fft: !ref <n_fft>
  win_length: {window_ms}
  hop_length: {hop_ms}
"""

_FIXED_FLOOR = """
# Fbank has no option for its floor, so its filters are replaced.
filterbank: !new:speechbrain.processing.features.Filterbank
  sample_rate: !ref <sample_rate>
  n_mels: !ref <n_mels>
  n_fft: !ref <n_fft>
  amin: {floor_power:.1e}
  top_db: .inf
__fix_floor: !apply:setattr [!ref <compute_features>, compute_fbanks, !ref <filterbank>]
"""

_MODULES = """
normalize: !new:speechbrain.processing.features.InputNormalization
  norm_type: {norm_type}

CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
  input_shape: [1, 8, !ref <n_mels>]
  num_blocks: 2
  num_layers_per_block: 1
  out_channels: [{conv_channels[0]:d}, {conv_channels[1]:d}]
  kernel_sizes: [3, 3]
  strides: [2, 2]
  residuals: [false, false]
  dropout: !ref <dropout>

Transformer: !new:speechbrain.lobes.models.transformer.TransformerASR.TransformerASR
  input_size: {front_end_outputs:d}
  d_model: !ref <d_model>
  nhead: {heads:d}
  num_encoder_layers: {layers:d}
  d_ffn: {ffn:d}
  kernel_size: {kernel:d}
  dropout: !ref <dropout>
  encoder_module: conformer
  attention_type: RelPosMHAXL
  conformer_activation: !name:torch.nn.GELU
  normalize_before: true
  causal: false
  num_decoder_layers: 0
  tgt_vocab: 1  # Only a decoder would use it.

wrapper: !new:speechbrain.lobes.models.transformer.TransformerASR.EncoderWrapper
  transformer: !ref <Transformer>

pt_model: !new:torch.nn.ModuleList
  - [!ref <CNN>, !ref <wrapper>]
"""


def describe_features(options: Mapping[str, Any]) -> list[str]:
    """What the encoder expects, in words. `options` is a config's `model`."""
    filterbank, fixed = _filterbank(options), options["normalisation"] == "fixed"
    floor = (
        f"at {FIXED_FLOOR_DB:g} dB"
        if filterbank.fixed_floor
        else f"{RANGE_DB:g} dB below the utterance's peak"
    )
    statistics = (
        "the stored mean and deviation (norm_type: global)"
        if fixed
        else "its mean and deviation in the utterance (norm_type: sentence)"
    )
    return [
        f"The encoder expects {filterbank.mels} log-mel bins of {SAMPLE_RATE} Hz mono audio in"
        " [-1, 1],",
        f"from windows of {filterbank.window} samples every {filterbank.hop}, floored {floor},",
        f"each bin normalised by {statistics}.",
    ]


def render(options: Mapping[str, Any], more: str) -> str:
    """The encoder's modules, then the template `more`.

    Loading the result runs code, so a template takes only numbers from `options`.
    """
    filterbank, fixed = _filterbank(options), options["normalisation"] == "fixed"
    template = _FEATURES + _FIXED_FLOOR * filterbank.fixed_floor + _MODULES + more
    derived = {
        "sample_rate": SAMPLE_RATE,
        "window": filterbank.window,
        "window_ms": 1000 * filterbank.window / SAMPLE_RATE,
        "hop_ms": 1000 * filterbank.hop / SAMPLE_RATE,
        "floor_power": FIXED_FLOOR_POWER,
        "norm_type": "global" if fixed else "sentence",
        "front_end_outputs": options["mels"] // SUBSAMPLING * options["conv_channels"][1],
        "stacked": SUBSAMPLING * options["mels"],
    }
    header = "".join(f"# {line}\n" for line in describe_features(options))
    return f"{header}\n{template.format_map(dict(options) | derived)}"


def pretrainer(loadables: Mapping[str, str]) -> str:
    lines = "".join(f"    {stem}: !ref <{key}>\n" for stem, key in loadables.items())
    return (
        f"\npretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer\n  loadables:\n{lines}"
    )


def _filterbank(options: Mapping[str, Any]) -> Filterbank:
    return make_filterbank(
        **{key: options[key] for key in ("mels", "window_ms", "hop_ms", "floor")}
    )
