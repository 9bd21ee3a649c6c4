"""SpeechBrain's models as they train, each loaded from our export. Importing this loads no JAX.

A batch holds `audio`, `clean`, `tokens` and `label`, with SpeechBrain's relative `lengths` and
`token_lengths`.
"""

import json
import math
import random
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from speechbrain.augment.augmenter import Augmenter
from speechbrain.augment.time_domain import DropChunk, DropFreq, SpeedPerturb
from speechbrain.inference.interfaces import Pretrained
from speechbrain.nnet.losses import ctc_loss, mse_loss, nll_loss
from speechbrain.processing.features import spectral_magnitude
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peer import STACKED, Chunks, Peer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Our fp32 does not use TF32 either.
torch.backends.cudnn.allow_tf32 = False

Batch = Mapping[str, Any]


class Learner(NamedTuple):
    modules: torch.nn.Module
    loss: Callable[[Batch], Tensor]


def config_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "run" / "config.json").read_text())


def exported(folder: Path, kind: type = Pretrained, *, training: bool = False) -> Any:
    options = {"freeze_params": not training, "run_opts": {"device": DEVICE}}
    return kind.from_hparams(str(folder / "export"), **options)


def encoder_of(folder: Path) -> Peer:
    peer = Peer(config_of(folder)["model"])
    for name in ("model", "linear", "quantizer"):
        peer.get_submodule(name).load_state_dict(torch.load(folder / "export" / f"{name}.ckpt"))
    return peer.to(DEVICE)


def optimiser_of(folder: Path, parameters: Any, rate: float) -> torch.optim.Optimizer:
    train = config_of(folder)["train"]
    if train["optimiser"] == "adadelta":
        return torch.optim.Adadelta(parameters, rate, train["betas"][1], train["epsilon"])
    values = train["betas"], train["epsilon"], train["weight_decay"]
    return torch.optim.AdamW(parameters, rate, *values, fused=True)


def pretraining(folder: Path) -> Learner:
    peer, options = encoder_of(folder), config_of(folder)["model"]

    def loss(batch: Batch) -> Tensor:
        audio, lengths = batch["audio"], batch["lengths"]
        # As in the recipe, one mask serves the batch, within its shortest row.
        frames = math.ceil((int(audio.shape[1] * lengths.min()) // 160 + 1) / STACKED)
        masked = round(options["mask_share"] * frames)
        positions = torch.randperm(frames, device=DEVICE)[:masked].sort().values
        noise = torch.randn(len(audio), STACKED * masked, options["mels"], device=DEVICE)
        chunks = batch["chunks"] if "chunks" in batch else _draw_chunks(options, peer.training)
        return peer.loss(audio, positions, options["mask_noise"] * noise, lengths, chunks)

    return Learner(peer, loss)


def _draw_chunks(options: Mapping[str, Any], training: bool) -> Chunks | None:
    if not training:
        return options["valid_chunk_size"], options["valid_left_chunks"]
    size = random.randint(options["min_chunk_size"], options["max_chunk_size"])
    left = random.randint(options["min_left_chunks"], options["max_left_chunks"])
    limited = random.random() < options["left_limit_probability"]
    return (
        (size, left if limited else None)
        if random.random() < options["chunk_probability"]
        else None
    )


def ctc(folder: Path) -> Learner:
    encoder = exported(folder, training=True).mods.encoder
    steps = [SpeedPerturb(16000, [95, 100, 105]), DropFreq(), DropChunk(1000, 2000, 1, 5)]
    augment = Augmenter(concat_original=True, augmentations=steps)
    augments = config_of(folder)["augment"]["keep_originals"]

    def loss(batch: Batch) -> Tensor:
        audio, lengths, labels = batch["audio"], batch["lengths"], _labels(batch)
        if augments and encoder.training:
            audio, lengths = augment(audio, lengths)
            labels = tuple(map(augment.replicate_labels, labels))
        return ctc_loss(encoder(audio, lengths), labels[0], lengths, labels[1], 0)

    return Learner(encoder, loss)


def speaker_id(folder: Path) -> Learner:
    mods = exported(folder, training=True).mods

    def loss(batch: Batch) -> Tensor:
        features = mods.mean_var_norm(mods.compute_features(batch["audio"]), batch["lengths"])
        log_probs = mods.classifier(mods.embedding_model(features, batch["lengths"]))
        return torch.nn.functional.nll_loss(log_probs[:, 0], batch["label"])

    return Learner(mods, loss)


def enhancement(folder: Path) -> Learner:
    model = exported(folder, training=True)

    def loss(batch: Batch) -> Tensor:
        noisy, clean = (
            spectral_magnitude(model.hparams.compute_stft(batch[key]), power=0.5).log1p()
            for key in ("audio", "clean")
        )
        return mse_loss(model.mods.enhance_model(noisy) * noisy, clean, batch["lengths"])

    return Learner(model.mods, loss)


def lm(folder: Path) -> Learner:
    model = exported(folder, training=True).hparams.lm_model.to(DEVICE)

    def loss(batch: Batch) -> Tensor:
        inputs, targets, lengths = _shifted(batch)
        return nll_loss(model(inputs)[0].log_softmax(-1), targets, lengths)

    return Learner(model, loss)


def asr(folder: Path) -> Learner:
    peer, options = exported(folder, training=True).hparams, config_of(folder)["model"]

    def loss(batch: Batch) -> Tensor:
        (inputs, targets, shares), lengths = _shifted(batch), batch["lengths"]
        encoded = peer.encoder(batch["audio"], lengths)
        log_probs = peer.seq_lin(peer.dec(peer.emb(inputs), encoded, lengths)[0]).log_softmax(-1)
        sequence = nll_loss(log_probs, targets, shares, label_smoothing=options["label_smoothing"])
        if not peer.asr_model.training:
            return sequence
        tokens, shares = _labels(batch)
        aligned = ctc_loss(peer.ctc_lin(encoded).log_softmax(-1), tokens, lengths, shares, 0)
        return sequence + options["ctc_weight"] * (aligned - sequence)

    return Learner(peer.asr_model.to(DEVICE), loss)


def _labels(batch: Batch) -> tuple[Tensor, Tensor]:
    return batch["tokens"], batch["token_lengths"]


def _shifted(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """A decoder's inputs, its targets with the end token, and their lengths."""
    tokens, shares = _labels(batch)
    longest = tokens.shape[1]
    return pad(tokens, (1, 0)), pad(tokens, (0, 1)), (shares * longest + 1) / (longest + 1)


def learner(folder: Path) -> Learner:
    meta = json.loads((folder / "run" / "meta.json").read_text())
    kinds = {each.__name__: each for each in (ctc, speaker_id, enhancement, lm, asr)}
    return (kinds | {"bestrq": pretraining})[meta["config"]](folder)


def counting() -> FlopCounterMode:
    """PyTorch's counter, with the LSTM that it lacks and the groups that its gradients ignore."""
    aten = torch.ops.aten

    def lstm(times: int, x: Any, inputs: Any, hidden: Any, *_: Any, **__: Any) -> int:
        return 2 * times * math.prod(x[:-1]) * (math.prod(inputs) + math.prod(hidden))

    def convolution(g: Any, x: Any, kernel: Any, *rest: Any, **_: Any) -> int:
        return 2 * sum(rest[-1][:2]) * math.prod(g) * math.prod(kernel[1:])

    formulas = {
        aten.mkldnn_rnn_layer: partial(lstm, 1),
        aten.mkldnn_rnn_layer_backward: partial(lstm, 2),
        aten.convolution_backward: convolution,
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)
