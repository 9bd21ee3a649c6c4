"""The CTC recogniser against SpeechBrain's fine-tuning recipe and its `EncoderASR`."""

import re
from pathlib import Path

from ml_collections import ConfigDict

from bestrq_jax.data.tokenizer import load_tokenizer
from bestrq_jax.torch_compat import hyperparams, labels, normaliser
from bestrq_jax.torch_compat.conformer import ConformerConverter, encoder_sizes, encoder_table
from bestrq_jax.torch_compat.converter import Export, Found
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Shaped, Table, common_size, layer_norm, linear

_HEAD = """
head: !new:speechbrain.nnet.containers.Sequential
"""
_BLOCK = """\
  linear{number}: !new:speechbrain.nnet.linear.Linear
    input_size: {inputs:d}
    n_neurons: {width:d}
  bn{number}: !new:speechbrain.nnet.normalization.LayerNorm
    input_size: {width:d}
  activation{number}: !new:torch.nn.LeakyReLU
  drop{number}: !new:torch.nn.Dropout
    p: {dropout:f}
"""
_MODULES = """
ctc_lin: !new:speechbrain.nnet.linear.Linear
  input_size: {head_width:d}
  n_neurons: {size:d}

model: !new:torch.nn.ModuleList
  - [!ref <head>, !ref <ctc_lin>]

# From (batch, samples) audio and its relative lengths to log-probabilities of tokens.
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
  compute_features: !ref <compute_features>
  normalize: !ref <normalize>
  CNN: !ref <CNN>
  wrapper: !ref <wrapper>
  head: !ref <head>
  ctc_lin: !ref <ctc_lin>
  log_softmax: !new:torch.nn.LogSoftmax
    dim: -1

modules:
  encoder: !ref <encoder>
"""
_GREEDY = """
decoding_function: !name:speechbrain.decoders.ctc_greedy_decode
  blank_id: 0
"""
_BEAM = """
decoding_function: !name:speechbrain.decoders.ctc.CTCBeamSearcher
test_beam_search:
  blank_index: 0
  beam_size: {beam:d}
  beam_prune_logp: {beam_prune:f}
  token_prune_min_logp: {token_prune:f}
  prune_history: true
"""
_LOADABLES = {name: name for name in ("pt_model", "model", "normalize", "tokenizer")}


class CTCConverter(ConformerConverter):
    def table(self, config: ConfigDict) -> Table:
        pairs = []
        for index in range(config.model.head_layers):
            pairs += linear(f"head.linears.{index}", f"model.0.linear{index + 1}.w")
            pairs += layer_norm(f"head.norms.{index}", f"model.0.bn{index + 1}.norm")
        return encoder_table("pt_model", *pairs, *linear("head.output", "model.1.w"))

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        options, tokenizer = config.model.to_dict(), load_tokenizer(assets)
        layers, width = options["head_layers"], options["head_width"]
        blocks = "".join(
            _BLOCK.format(
                number=number,
                inputs=options["width"] if number == 1 else width,
                width=width,
                dropout=options["head_dropout"] * (number < layers),
            )
            for number in range(1, layers + 1)
        )
        decoding = _GREEDY if config.decode.beam == 1 else _BEAM.format(**config.decode)
        building, files = labels.tokenizer_export(tokenizer)
        template = _HEAD + blocks + _MODULES + decoding + building
        text = hyperparams.render(options | {"size": tokenizer.size}, template)
        states = self.states(config, weights, assets)
        del states[normaliser.PRETRAINING_FILE]
        notes = ["speechbrain.inference.EncoderASR.from_hparams loads the folder."]
        if config.decode.ngram:
            notes.append("It decodes without the n-gram model, which stays in the run's assets.")
        return Export(states, text, _LOADABLES, files, notes)

    def read(self, origin: Source, assets: Path) -> Found:
        tensors, source = origin.tensors("pt_model") | origin.tensors("model"), str(origin.folder)
        labels.read_tokenizer(origin).save(assets)
        layers = [key for key in tensors if re.fullmatch(r"model\.0\.linear\d+\.w\.weight", key)]
        sizes = encoder_sizes(tensors, "pt_model", source) | {
            "model.head_layers": len(layers),
            "model.head_width": common_size(tensors, layers or ["model.0.linear1"], 0, source),
        }
        return Found(tensors | normaliser.read(origin), sizes)
