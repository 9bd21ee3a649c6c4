"""The language model against SpeechBrain's `RNNLM`, and the class of its template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.data.subwords import WORD_START
from bestrq_jax.data.tokenizer import SentencePiece, Tokenizer, load_tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.models import rnn_lm
from bestrq_jax.torch_compat import files, labels, seq2seq_tables
from bestrq_jax.torch_compat.converter import Converter, Export, Found
from bestrq_jax.torch_compat.seq2seq_settings import check_language_model
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Shaped, Table, by_file

STORED = "lm.safetensors"
"""In a recogniser's assets: its language model's weights, by our names."""

_MODULE = """
lm_model: !new:speechbrain.lobes.models.RNNLM.RNNLM
  output_neurons: {vocabulary:d}
  embedding_dim: {embedding:d}
  rnn_layers: {layers:d}
  rnn_neurons: {width:d}
  dnn_blocks: {blocks:d}
  dnn_neurons: {outputs:d}
  dropout: 0.0
  return_hidden: true
"""


class LMConverter(Converter):
    needs = ("lm.ckpt", "model.ckpt", labels.TOKENIZER_FILE)

    def table(self, config: ConfigDict) -> Table:
        return seq2seq_tables.language_model(config.model)

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        text, states = lm_export(weights)
        building, others = tokenizer_export(load_tokenizer(assets))
        text += building + "\nmodules:\n  lm_model: !ref <lm_model>\n"
        note = "lm.ckpt is SpeechBrain's RNNLM, and token 0 starts and ends a sentence."
        return Export(states, text, {"lm": "lm_model", "tokenizer": "tokenizer"}, others, [note])

    def read(self, origin: Source, assets: Path) -> Found:
        tensors = origin.tensors("lm", "model")
        sizes = seq2seq_tables.language_model_sizes(tensors, str(origin.folder))
        read_tokenizer(origin, sizes.pop("vocabulary")).save(assets)
        return Found(tensors, {f"model.{key}": size for key, size in sizes.items()})

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        check_language_model(hyperparams)
        return {}

    def weights(
        self, tensors: Arrays, config: ConfigDict, shapes: Shaped, origin: Source, assets: Path
    ) -> Arrays:
        return lm_weights(tensors, str(origin.folder))


def lm_export(weights: Shaped) -> tuple[str, dict[str, dict[str, Any]]]:
    """The YAML that builds `lm_model`, and its file."""
    sizes = rnn_lm.sizes_of(weights)
    dense = sizes["dense_width"]
    text = _MODULE.format(**sizes, blocks=dense > 0, outputs=dense or sizes["width"])
    return text, by_file(seq2seq_tables.language_model(sizes).to_torch(weights))


def lm_weights(tensors: Arrays, source: str) -> Arrays:
    """From the file `lm`, of either class."""
    sizes = seq2seq_tables.language_model_sizes(tensors, source)
    table = seq2seq_tables.language_model(sizes, template=seq2seq_tables.is_template(tensors))
    return table.from_torch(tensors, rnn_lm.skeleton_of(sizes).shapes, source)


def stored_weights(assets: Path) -> Arrays:
    """Empty if the recogniser has no language model."""
    return files.read(assets / STORED) if (assets / STORED).exists() else {}


def read_tokenizer(origin: Source, vocabulary: int) -> Tokenizer:
    tokenizer = load_tokenizer(origin.tokenizer) if origin.tokenizer else None
    tokenizer = tokenizer or labels.read_tokenizer(origin)
    if tokenizer.size != vocabulary:
        raise UserError(
            f"the tokenizer has {tokenizer.size:,} tokens, but the model in {origin.folder} has"
            f" {vocabulary:,}. Give the one that it was trained with, as --config.tokenizer=FILE."
        )
    return tokenizer


def tokenizer_export(tokenizer: Tokenizer) -> tuple[str, Mapping[str, bytes]]:
    """Always as SentencePiece, the only kind that `EncoderDecoderASR` can call."""
    if not isinstance(tokenizer, SentencePiece):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model = ModelProto(trainer_spec={"model_type": "CHAR"})
        model.normalizer_spec.add_dummy_prefix = False
        model.pieces.add(piece="<unk>", type="UNKNOWN")
        for piece in tokenizer.pieces[1:]:
            model.pieces.add(piece=piece.replace(" ", WORD_START))
        tokenizer = SentencePiece(model.SerializeToString())
    return labels.tokenizer_export(tokenizer)
