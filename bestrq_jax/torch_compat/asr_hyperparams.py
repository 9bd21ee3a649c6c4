"""The `hyperparams.yaml` with which `EncoderDecoderASR` loads an exported recogniser.

Loading it runs code, so the templates take only numbers.
"""

from collections.abc import Mapping
from typing import Any

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.torch_compat import hyperparams

_CRDNN = """\
compute_features: !new:speechbrain.lobes.features.Fbank
  sample_rate: {sample_rate:d}
  n_mels: {mels:d}
  n_fft: {window:d}
  win_length: {window_ms:f}
  hop_length: {hop_ms:f}

normalize: !new:speechbrain.processing.features.InputNormalization
  norm_type: {norm_type}

enc: !new:speechbrain.lobes.models.CRDNN.CRDNN
  input_shape: [null, null, {mels:d}]
  dropout: {dropout:f}
  cnn_blocks: {blocks:d}
  cnn_channels: {channels}
  inter_layer_pooling_size: {pooling}
  time_pooling: true
  time_pooling_size: 4
  rnn_class: !name:speechbrain.nnet.RNN.LSTM
  rnn_layers: {rnn_layers:d}
  rnn_neurons: {rnn_width:d}
  dnn_blocks: {dense_layers:d}
  dnn_neurons: {dense_width:d}

encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
  compute_features: !ref <compute_features>
  normalize: !ref <normalize>
  model: !ref <enc>
"""
_CONFORMER = """
enc: !ref <pt_model>

encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
  compute_features: !ref <compute_features>
  normalize: !ref <normalize>
  CNN: !ref <CNN>
  wrapper: !ref <wrapper>
"""
_DECODER = """
emb: !new:speechbrain.nnet.embedding.Embedding
  num_embeddings: {tokens:d}
  embedding_dim: {embedding:d}

dec: !new:speechbrain.nnet.RNN.AttentionalRNNDecoder
  rnn_type: gru
  attn_type: location
  num_layers: 1
  enc_dim: {encoded:d}
  input_size: {embedding:d}
  hidden_size: {decoder_width:d}
  attn_dim: {attention_width:d}
  channels: {location_channels:d}
  kernel_size: {location_radius:d}
  dropout: {dropout:f}

ctc_lin: !new:speechbrain.nnet.linear.Linear
  input_size: {encoded:d}
  n_neurons: {tokens:d}

seq_lin: !new:speechbrain.nnet.linear.Linear
  input_size: {decoder_width:d}
  n_neurons: {tokens:d}

asr_model: !new:torch.nn.ModuleList
  - [!ref <enc>, !ref <emb>, !ref <dec>, !ref <ctc_lin>, !ref <seq_lin>]
"""
_SCORERS = {
    "rnnlm": """
rnnlm_scorer: !new:speechbrain.decoders.scorer.RNNLMScorer
  language_model: !ref <lm_model>
  temperature: {lm_temperature:f}
""",
    "coverage": """
coverage_scorer: !new:speechbrain.decoders.scorer.CoverageScorer
  vocab_size: {tokens:d}
""",
    "ctc": """
ctc_scorer: !new:speechbrain.decoders.scorer.CTCScorer
  ctc_fc: !ref <ctc_lin>
  blank_index: 0
  eos_index: 0
""",
}
_SEARCH = """
scorer: !new:speechbrain.decoders.scorer.ScorerBuilder
  scorer_beam_scale: 1.5
  full_scorers: [{full}]
  partial_scorers: [{partial}]
  weights: {{{weights}}}

decoder: !new:speechbrain.decoders.S2SRNNBeamSearcher
  embedding: !ref <emb>
  decoder: !ref <dec>
  linear: !ref <seq_lin>
  bos_index: 0
  eos_index: 0
  min_decode_ratio: 0.0
  max_decode_ratio: 1.0
  beam_size: {beam:d}
  temperature: {temperature:f}
  using_eos_threshold: {ends}
  eos_threshold: {end_threshold:f}
  using_max_attn_shift: {shifts}
  max_attn_shift: {max_shift:d}
"""
_SCORED = "  scorer: !ref <scorer>\n"
_SCORED_WITH_CTC = """
# The searcher's constructor refuses CTC when the blank is the end token, which its scorer handles.
__attach_scorer: !apply:setattr [!ref <decoder>, scorer, !ref <scorer>]
__weigh_decoder: !apply:setattr [!ref <decoder>, attn_weight, {attention_weight:f}]
"""
_MODULES = """
modules:
  encoder: !ref <encoder>
  decoder: !ref <decoder>
  ctc_lin: !ref <ctc_lin>
"""


def render(options: Mapping[str, Any], decode: Mapping[str, Any], tokens: int, lm: str) -> str:
    """`options` and `decode` are a config's sections, and `lm` builds any `lm_model`."""
    if options["encoder"] == "conformer":
        text, encoded = hyperparams.render(options, _CONFORMER), options["width"]
    else:
        text = _crdnn(options)
        encoded = options["dense_width"] if options["dense_layers"] else 2 * options["rnn_width"]
    text += _DECODER.format_map(dict(options) | {"tokens": tokens, "encoded": encoded})
    text += lm + _search(decode, tokens, bool(lm))
    return text + _MODULES + "  lm_model: !ref <lm_model>\n" * bool(lm)


def _crdnn(options: Mapping[str, Any]) -> str:
    channels = list(map(int, options["conv_channels"]))
    return _CRDNN.format(
        **options,
        sample_rate=SAMPLE_RATE,
        window=round(options["window_ms"] * SAMPLE_RATE / 1000),
        norm_type="global" if options["normalisation"] == "fixed" else "sentence",
        blocks=len(channels),
        channels=channels,
        pooling=[2] * len(channels),
    )


def _search(decode: Mapping[str, Any], tokens: int, has_lm: bool) -> str:
    weights = {name: decode[f"{name}_weight"] for name in ("coverage", "ctc")}
    weights = {"rnnlm": decode["lm_weight"] * has_lm} | weights
    used = [name for name in weights if weights[name]]
    template = "".join(_SCORERS[name] for name in used) + _SEARCH
    return (template + (_SCORED_WITH_CTC if "ctc" in used else _SCORED)).format(
        **decode,
        tokens=tokens,
        full=", ".join(f"!ref <{name}_scorer>" for name in used if name != "ctc"),
        partial="!ref <ctc_scorer>" * ("ctc" in used),
        weights=", ".join(f"{name}: {weights[name]:f}" for name in used),
        ends=decode["end_threshold"] > 0,
        shifts=decode["max_shift"] > 0,
        attention_weight=1 - weights["ctc"],
    )
