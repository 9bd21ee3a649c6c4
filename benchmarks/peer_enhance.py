"""SpeechBrain's side of `benchmarks.enhance`, on an export. Importing this loads no JAX.

As a command, it enhances a folder: python -m benchmarks.peer_enhance EXPORT SPEECH OUT
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch
from speechbrain.inference.enhancement import SpectralMaskEnhancement
from speechbrain.nnet.losses import mse_loss

ROWS = 16


def training(export: Path, noisy: np.ndarray, clean: np.ndarray) -> Callable[[], float]:
    model = SpectralMaskEnhancement.from_hparams(str(export), freeze_params=False)
    weights = list(model.mods.parameters())
    optimiser = torch.optim.Adam(weights, lr=1e-4, fused=True)

    def update() -> float:
        features, target = (model.compute_features(torch.from_numpy(x)) for x in (noisy, clean))
        masked = model.mods.enhance_model(features) * features
        loss = mse_loss(masked, target, torch.ones(len(noisy)))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 5)
        optimiser.step()
        return loss.item()

    return update


def enhancing(export: Path, clips: Sequence[np.ndarray], rows: int = ROWS) -> Callable[[], list]:
    """In batches of similar lengths, whose padding changes its results a little."""
    model = SpectralMaskEnhancement.from_hparams(str(export))
    order = sorted(range(len(clips)), key=lambda index: -len(clips[index]))

    @torch.inference_mode()
    def enhance() -> list:
        results = {}
        for start in range(0, len(order), rows):
            members = order[start : start + rows]
            batch = [torch.from_numpy(clips[index]) for index in members]
            enhanced = model.enhance_batch(torch.nn.utils.rnn.pad_sequence(batch, batch_first=True))
            results |= zip(members, enhanced.numpy(), strict=True)
        return [results[index][: len(clip)] for index, clip in enumerate(clips)]

    return enhance


if __name__ == "__main__":
    export, speech, out = map(Path, sys.argv[1:])
    files = sorted(speech.rglob("*.flac"))
    results = enhancing(export, [soundfile.read(file, dtype="float32")[0] for file in files])()
    for file, result in zip(files, results, strict=True):
        path = (out / file.relative_to(speech)).with_suffix(".wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, result, 16000, "FLOAT")
