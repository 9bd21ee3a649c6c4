"""The x-vector against SpeechBrain's speaker template, its classifier and its verifier."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.classes import load_classes, save_classes
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat.converter import Converter, Export, Found
from bestrq_jax.torch_compat.document import Document, children
from bestrq_jax.torch_compat.labels import encode_labels, read_labels
from bestrq_jax.torch_compat.recurrent import batch_norm, batches_tracked
from bestrq_jax.torch_compat.settings import SUPPORTED
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Layout, Shaped, Table, by_file, common_size, linear

_HYPERPARAMS = """\
compute_features: !new:speechbrain.lobes.features.Fbank
  sample_rate: {sample_rate:d}
  n_mels: {mels:d}
  n_fft: {window:d}
  win_length: {window_ms:f}
  hop_length: {hop_ms:f}

mean_var_norm: !new:speechbrain.processing.features.InputNormalization
  norm_type: sentence
  std_norm: false

embedding_model: !new:speechbrain.lobes.models.Xvector.Xvector
  in_channels: {mels:d}
  tdnn_blocks: {blocks:d}
  tdnn_channels: {channels}
  tdnn_kernel_sizes: {kernels}
  tdnn_dilations: {dilations}
  lin_neurons: {emb_dim:d}

classifier: !new:speechbrain.lobes.models.Xvector.Classifier
  input_shape: [null, null, {emb_dim:d}]
  lin_neurons: {emb_dim:d}
  out_neurons: {classes:d}

label_encoder: !new:speechbrain.dataio.encoder.CategoricalEncoder
__count_labels: !apply:speechbrain.dataio.encoder.CategoricalEncoder.expect_len
  - !ref <label_encoder>
  - {classes:d}

modules:
  compute_features: !ref <compute_features>
  mean_var_norm: !ref <mean_var_norm>
  embedding_model: !ref <embedding_model>
  classifier: !ref <classifier>
"""
_LOADABLES = {name: name for name in ("embedding_model", "classifier", "label_encoder")}
_LABELS_FILE = "label_encoder.ckpt"
_BLOCKS, _HIDDEN = "embedding_model.blocks", "classifier.DNN.block_0"
_CONVOLUTION = Layout((2, 1, 0))

_ACTIVATION = {"activation": ("LeakyReLU", ("LeakyReLU",))}
_REPRODUCED: dict[str, Mapping[str, tuple[Any, tuple[Any, ...]]]] = {
    "Fbank": SUPPORTED["Fbank"],
    "InputNormalization": {"norm_type": ("global", ("sentence",)), "std_norm": (True, (False,))},
    "Xvector": _ACTIVATION,
    "Classifier": _ACTIVATION,
}


class SpeakerConverter(Converter):
    def table(self, config: ConfigDict) -> Table:
        layers = len(config.model.tdnn_kernels)
        norms = {f"xvector.layers.{n}.norm": f"{_BLOCKS}.{3 * n + 2}.norm" for n in range(layers)}
        norms["classifier.input_norm"] = "classifier.norm.norm"
        norms["classifier.hidden_norm"] = f"{_HIDDEN}.norm.norm"
        pairs = [pair for names in norms.items() for pair in batch_norm(*names)]
        for n in range(layers):
            pairs += linear(f"xvector.layers.{n}", f"{_BLOCKS}.{3 * n}.conv", _CONVOLUTION)
        pairs += linear("xvector.output", f"{_BLOCKS}.{3 * layers + 1}.w")
        pairs += linear("classifier.hidden", f"{_HIDDEN}.linear.w")
        pairs += linear("classifier.output", "classifier.out.w")
        return Table(pairs, [batches_tracked(theirs) for theirs in norms.values()])

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        options, classes = config.model, load_classes(assets)
        files = {_LABELS_FILE: encode_labels(classes)}
        if options.encoder != "xvector":
            return Export.of_weights(weights)._replace(files=files)
        layers = len(options.tdnn_kernels)
        text = _HYPERPARAMS.format(
            sample_rate=SAMPLE_RATE,
            window=round(options.window_ms * SAMPLE_RATE / 1000),
            blocks=layers,
            channels=[int(options.tdnn_channels)] * (layers - 1) + [int(options.tdnn_channels_out)],
            kernels=list(map(int, options.tdnn_kernels)),
            dilations=list(map(int, options.tdnn_dilations)),
            classes=len(classes),
            **options,
        )
        note = (
            "speechbrain.inference.EncoderClassifier.from_hparams loads the folder, and so does"
            " SpeakerRecognition,\nwhich needs the threshold that `bestrq verify` prints."
        )
        states = by_file(self.table(config).to_torch(weights))
        return Export(states, text, _LOADABLES, files, [note])

    def read(self, origin: Source, assets: Path) -> Found:
        tensors = origin.tensors("embedding_model") | origin.tensors("classifier")
        classes, _ = read_labels(path := origin.beside(_LABELS_FILE, "label_encoder.txt"))

        def size(axis: int, *layers: str) -> int:
            keys = [f"{layer}.weight" for layer in layers]
            return common_size(tensors, keys, axis, str(origin.folder))

        count = sum(bool(re.fullmatch(rf"{_BLOCKS}\.\d+\.conv\.weight", key)) for key in tensors)
        layers = [f"{_BLOCKS}.{3 * n}.conv" for n in range(max(count, 1))]
        sizes = {
            "model.mels": size(1, layers[0]),
            "model.tdnn_channels": size(0, *layers[:-1] or layers),
            "model.tdnn_channels_out": size(0, layers[-1]),
            "model.tdnn_kernels": tuple(size(2, layer) for layer in layers),
            "model.emb_dim": size(0, f"{_BLOCKS}.{3 * count + 1}.w"),
        }
        if (outputs := size(0, "classifier.out.w")) != len(classes):
            raise UserError(
                f"{path} has {len(classes)} labels, but the classifier has {outputs} outputs. Give"
                " the labels that it was trained with."
            )
        save_classes(assets, classes)
        return Found(tensors, sizes)

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        document = _SpeakerDocument(hyperparams)
        document.require(_REPRODUCED)
        settings = document.framing("Fbank")
        if document.builds("Xvector"):
            found = document.get("Xvector", "tdnn_dilations", [1, 2, 3, 1, 1])
            if not (isinstance(found, list) and all(type(each) is int for each in found)):
                raise document.unsupported("Xvector", "tdnn_dilations", found, "whole numbers")
            settings["model.tdnn_dilations"] = tuple(found)
        return settings


class _SpeakerDocument(Document):
    """A verifier's file also builds a normaliser for vectors, which is not applied by default."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if node := self._top.get("mean_var_norm"):
            self._objects["InputNormalization"] = children(node)
