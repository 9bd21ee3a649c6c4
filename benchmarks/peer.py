"""The installed SpeechBrain's BEST-RQ, at the sizes of one of our configs.

Importing this loads no JAX, so that a benchmark can time it in a process of its own.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.quantisers import RandomProjectionQuantizer
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from torch import Tensor
from torch.nn import functional

STACKED = 4

Chunks = tuple[int, int | None]
"""A chunk's size in encoder frames, and the chunks in view before it; None for all of them."""


class Peer(torch.nn.Module):
    """`options` is a config's `model` section. Submodules are named for the recipe's files.

    `lengths` are SpeechBrain's: each row's share of the longest, and None if no row is padded.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        mels, width = options["mels"], options["width"]
        self.fbank = Fbank(
            n_mels=mels,
            n_fft=round(16 * options["window_ms"]),
            win_length=options["window_ms"],
            hop_length=options["hop_ms"],
        )
        if options["floor"] == "fixed":
            self.fbank.compute_fbanks.amin, self.fbank.compute_fbanks.top_db = 1e-8, math.inf
        fixed = options["normalisation"] == "fixed"
        self.normalizer = InputNormalization(norm_type="global" if fixed else "sentence")
        front_end = ConvolutionFrontEnd(
            input_shape=(8, 10, mels),
            num_blocks=2,
            num_layers_per_block=1,
            out_channels=options["conv_channels"],
            kernel_sizes=(3, 3),
            strides=(2, 2),
            residuals=(False, False),
            dropout=options["dropout"],
        )
        transformer = TransformerASR(
            tgt_vocab=1,
            input_size=mels // STACKED * options["conv_channels"][1],
            d_model=width,
            nhead=options["heads"],
            num_encoder_layers=options["layers"],
            num_decoder_layers=0,
            d_ffn=options["ffn"],
            kernel_size=options["kernel"],
            dropout=options["dropout"],
            layerdrop_prob=options["layer_drop"],
            activation=torch.nn.GELU,
            conformer_activation=torch.nn.GELU,
            encoder_module="conformer",
            attention_type="RelPosMHAXL",
            normalize_before=True,
            causal=False,
        )
        self.model = torch.nn.ModuleList([front_end, EncoderWrapper(transformer)])
        self.quantizer = RandomProjectionQuantizer(
            STACKED * mels, options["code_size"], options["codes"]
        )
        self.linear = Linear(input_size=width, n_neurons=options["codes"])

    def load_weights(self, weights: Mapping[str, Any]) -> "Peer":
        """Takes our weights, strictly. This alone imports JAX."""
        from bestrq_jax.torch_compat.bestrq import TABLE
        from bestrq_jax.torch_compat.table import by_file

        tensors = {key: torch.from_numpy(array) for key, array in TABLE.to_torch(weights).items()}
        files = by_file(tensors)
        # The normaliser keeps its statistics outside the state dict.
        vars(self.normalizer).update(files.pop("normalizer"))
        for name, state in files.items():
            self.get_submodule(name).load_state_dict(state, strict=True)
        return self

    def features(self, audio: Tensor, lengths: Tensor | None = None) -> Tensor:
        # So late an epoch never updates stored statistics.
        return self.normalizer(self.fbank(audio), lengths, epoch=math.inf)

    def pretraining_features(self, audio: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With zero frames in front, up to a multiple of four."""
        features = self.features(audio, lengths)
        return functional.pad(features, (0, 0, -features.shape[1] % STACKED, 0))

    def targets(self, features: Tensor) -> Tensor:
        return self.quantizer(features.reshape(len(features), -1, STACKED * features.shape[2]))

    def encode(
        self, features: Tensor, lengths: Tensor | None = None, chunks: Chunks | None = None
    ) -> Tensor:
        front_end, encoder = self.model
        chunking = DynChunkTrainConfig(*chunks) if chunks else None
        return encoder(front_end(features), lengths, dynchunktrain_config=chunking)

    def frames(
        self, audio: Tensor, lengths: Tensor | None = None, chunks: Chunks | None = None
    ) -> Tensor:
        """Encoder frames of (batch, samples) audio, with no feature frames prepended."""
        return self.encode(self.features(audio, lengths), lengths, chunks)

    def loss(
        self,
        audio: Tensor,
        positions: Tensor,
        noise: Tensor,
        lengths: Tensor | None = None,
        chunks: Chunks | None = None,
    ) -> Tensor:
        """The mean loss at `positions`, the encoder frames that are masked in every row.

        `noise` is (batch, 4 * positions, mels), and takes the place of their features.
        """
        features = self.pretraining_features(audio, lengths)
        hidden = (STACKED * positions[:, None] + torch.arange(STACKED)).flatten()
        # Quantising the other frames too would only slow the peer down.
        targets = self.targets(features[:, hidden])
        encoded = self.encode(features.index_copy(1, hidden, noise), lengths, chunks)
        logits = self.linear(encoded)[:, positions]
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
