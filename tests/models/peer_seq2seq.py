"""The installed SpeechBrain's recogniser, language models and beam search, at given sizes.

Sizes are our models' keyword arguments, and default to the templates'.
"""

from collections.abc import Mapping
from typing import Any

import torch
from speechbrain.decoders import S2SRNNBeamSearcher
from speechbrain.decoders.scorer import CoverageScorer, CTCScorer, RNNLMScorer, ScorerBuilder
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.lobes.models.RNNLM import RNNLM
from speechbrain.nnet.embedding import Embedding
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.RNN import LSTM, AttentionalRNNDecoder
from speechbrain.processing.features import InputNormalization
from torch import Tensor

ENCODER = {
    "mels": 40,
    "conv_channels": (128, 256),
    "rnn_layers": 4,
    "rnn_width": 1024,
    "dense_layers": 2,
    "dense_width": 512,
    "dropout": 0.15,
}
DECODER = {
    "vocabulary": 1000,
    "embedding": 128,
    "decoder_width": 1024,
    "attention_width": 1024,
    "location_channels": 10,
    "location_radius": 100,
    "dropout": 0.15,
}
TEMPLATE_LM = {
    "vocabulary": 1000,
    "embedding": 256,
    "layers": 2,
    "width": 512,
    "dense_width": 0,
    "dropout": 0.0,
}


def _files(table: Any, weights: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    from bestrq_jax.torch_compat.table import by_file

    return by_file({key: torch.from_numpy(x) for key, x in table.to_torch(weights).items()})


class PeerLM(RNNLM):
    """Gives logits and a state. Without a dense block, its arithmetic is the LM template's."""

    def __init__(self, sizes: Mapping[str, Any] = TEMPLATE_LM) -> None:
        sizes = TEMPLATE_LM | dict(sizes)
        super().__init__(
            output_neurons=sizes["vocabulary"],
            embedding_dim=sizes["embedding"],
            dropout=sizes["dropout"],
            rnn_layers=sizes["layers"],
            rnn_neurons=sizes["width"],
            dnn_blocks=int(sizes["dense_width"] > 0),
            dnn_neurons=sizes["dense_width"] or sizes["width"],
            return_hidden=True,
        )
        self.sizes = sizes

    def load_weights(self, weights: Mapping[str, Any]) -> "PeerLM":
        """Takes our weights, strictly. This imports JAX."""
        from bestrq_jax.torch_compat.seq2seq_tables import language_model

        self.load_state_dict(_files(language_model(self.sizes), weights)["lm"], strict=True)
        return self


class PeerRecogniser(torch.nn.Module):
    """Submodules are named for the template's files. `lengths` are shares of the longest row."""

    def __init__(
        self, encoder: Mapping[str, Any] = ENCODER, decoder: Mapping[str, Any] = DECODER
    ) -> None:
        super().__init__()
        self.sizes, decoder = ENCODER | dict(encoder), DECODER | dict(decoder)
        sizes, blocks = self.sizes, len(self.sizes["conv_channels"])
        encoded = sizes["dense_width"] if sizes["dense_layers"] else 2 * sizes["rnn_width"]
        self.vocabulary = decoder["vocabulary"]
        self.fbank = Fbank(n_mels=sizes["mels"])
        self.normalizer = InputNormalization(norm_type="global")
        crdnn = CRDNN(
            input_shape=[None, None, sizes["mels"]],
            dropout=sizes["dropout"],
            cnn_blocks=blocks,
            cnn_channels=sizes["conv_channels"],
            inter_layer_pooling_size=(2,) * blocks,
            time_pooling=True,
            time_pooling_size=4,
            rnn_class=LSTM,
            rnn_layers=sizes["rnn_layers"],
            rnn_neurons=sizes["rnn_width"],
            rnn_re_init=True,
            dnn_blocks=sizes["dense_layers"],
            dnn_neurons=sizes["dense_width"],
        )
        attending = AttentionalRNNDecoder(
            rnn_type="gru",
            attn_type="location",
            hidden_size=decoder["decoder_width"],
            attn_dim=decoder["attention_width"],
            num_layers=1,
            enc_dim=encoded,
            input_size=decoder["embedding"],
            channels=decoder["location_channels"],
            kernel_size=decoder["location_radius"],
            dropout=decoder["dropout"],
        )
        heads = [
            Linear(input_size=width, n_neurons=self.vocabulary)
            for width in (encoded, decoder["decoder_width"])
        ]
        embedding = Embedding(self.vocabulary, decoder["embedding"])
        self.model = torch.nn.ModuleList([crdnn, embedding, attending, *heads])

    def load_weights(self, weights: Mapping[str, Any]) -> "PeerRecogniser":
        """Takes our weights, strictly. This imports JAX."""
        from bestrq_jax.torch_compat.seq2seq_tables import crdnn_recogniser

        files = _files(crdnn_recogniser(self.sizes), weights)
        # The normaliser keeps its statistics outside the state dict.
        vars(self.normalizer).update(files["normalizer"])
        self.model.load_state_dict(files["model"], strict=True)
        return self

    def features(self, audio: Tensor, lengths: Tensor | None = None) -> Tensor:
        # So late an epoch never updates stored statistics.
        return self.normalizer(self.fbank(audio), lengths, epoch=float("inf"))

    def encode(self, features: Tensor) -> Tensor:
        return self.model[0](features)

    def ctc_logits(self, encoded: Tensor) -> Tensor:
        return self.model[3](encoded)

    def log_probs(self, encoded: Tensor, lengths: Tensor, tokens: Tensor) -> Tensor:
        _, embedding, decoder, _, head = self.model
        return head(decoder(embedding(tokens), encoded, lengths)[0]).log_softmax(-1)

    def searcher(self, settings: Mapping[str, Any], lm: PeerLM | None = None) -> S2SRNNBeamSearcher:
        """`settings` has the fields of our `Search`. Call the result on (encoded, lengths)."""
        _, embedding, decoder, ctc_head, head = self.model
        weights, full, partial = {}, [], []
        if lm is not None:
            weights["rnnlm"] = settings["lm_weight"]
            full.append(RNNLMScorer(lm, settings["lm_temperature"]))
        if settings["coverage_weight"]:
            weights["coverage"] = settings["coverage_weight"]
            full.append(CoverageScorer(self.vocabulary))
        if settings["ctc_weight"]:
            weights["ctc"] = settings["ctc_weight"]
            partial.append(CTCScorer(ctc_head, blank_index=0, eos_index=0))
        searcher = S2SRNNBeamSearcher(
            embedding=embedding,
            decoder=decoder,
            linear=head,
            temperature=settings["temperature"],
            bos_index=0,
            eos_index=0,
            min_decode_ratio=0.0,
            max_decode_ratio=1.0,
            beam_size=settings["beam"],
            return_topk=settings["n_best"] > 1,
            topk=settings["n_best"],
            using_eos_threshold=settings["end_threshold"] is not None,
            eos_threshold=settings["end_threshold"],
            using_max_attn_shift=settings["max_shift"] is not None,
            max_attn_shift=settings["max_shift"],
        )
        # Its constructor refuses CTC when the blank is the end token, which its scorer can handle.
        searcher.scorer = ScorerBuilder(weights, full, partial, scorer_beam_scale=1.5)
        searcher.attn_weight = 1 - (settings["ctc_weight"] or 0)
        return searcher
