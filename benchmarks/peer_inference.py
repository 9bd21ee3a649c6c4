"""SpeechBrain's side of the inference jobs, on an export. Importing this loads no JAX.

As a command it also writes or prints the results, as ours does:

    python -m benchmarks.peer_inference JOB MODEL AUDIO OUT
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from speechbrain.inference import EncoderASR, EncoderClassifier, SpectralMaskEnhancement
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from torch import Tensor

from benchmarks.peer_tasks import DEVICE, encoder_of, exported

Rows = Callable[[Tensor, Tensor, Sequence[int]], Sequence[Any]]
"""From padded audio, its relative lengths and its samples, to each row's result."""

# Sorted by length, up to this much padded audio a batch, at which the peer is fastest.
_BATCH_SECONDS = {"embed": 30, "transcribe": 30, "classify": 30, "enhance": 160}


def _embed(folder: Path) -> Rows:
    peer = encoder_of(folder).eval()

    def rows(audio: Tensor, shares: Tensor, samples: Sequence[int]) -> list:
        frames = peer.frames(audio, shares if len(audio) > 1 else None).cpu().numpy()
        return [row[: count // 640 + 1] for row, count in zip(frames, samples, strict=True)]

    return rows


def _transcribe(folder: Path) -> Rows:
    peer = exported(folder, EncoderASR)
    return lambda audio, shares, _: [
        " ".join(t.split()) for t in peer.transcribe_batch(audio, shares)[0]
    ]


def _classify(folder: Path) -> Rows:
    peer = exported(folder, EncoderClassifier)

    def rows(audio: Tensor, shares: Tensor, _: Sequence[int]) -> list:
        _, scores, _, labels = peer.classify_batch(audio, shares)
        return list(zip(labels, scores.exp().tolist(), strict=True))

    return rows


def _enhance(folder: Path) -> Rows:
    peer = exported(folder, SpectralMaskEnhancement)

    def rows(audio: Tensor, _: Tensor, samples: Sequence[int]) -> list:
        enhanced = peer.enhance_batch(audio).cpu().numpy()
        return [row[:count] for row, count in zip(enhanced, samples, strict=True)]

    return rows


_JOBS = {"embed": _embed, "transcribe": _transcribe, "classify": _classify, "enhance": _enhance}


def job(name: str, folder: Path, paths: Sequence[Path], check: bool = True) -> Callable[[], list]:
    """With `check`, the first pass is unbatched, since padding changes the peer's results."""
    rows, budgets = _JOBS[name](folder), iter([0] * check)

    @torch.no_grad()
    def run() -> list:
        results = {}
        for batch in _by_length(paths, next(budgets, _BATCH_SECONDS[name])):
            waves = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in batch]
            audio, samples = torch.nn.utils.rnn.pad_sequence(waves, True), list(map(len, waves))
            shares = torch.tensor(samples, device=DEVICE) / audio.shape[1]
            results.update(zip(batch, rows(audio.to(DEVICE), shares, samples), strict=True))
        return [results[path] for path in paths]

    return run


def _by_length(paths: Sequence[Path], seconds: float) -> Iterator[list[Path]]:
    samples = {path: soundfile.info(path).frames for path in paths}
    left = sorted(paths, key=lambda path: -samples[path])
    while left:
        rows = max(1, int(seconds * 16000 // samples[left[0]]))
        yield left[:rows]
        left = left[rows:]


def stream(folder: Path, audio: np.ndarray, size: int, left: int) -> Callable[[], np.ndarray]:
    """Only its Conformer streams. It is spared computing features and the front end by chunks."""
    peer = encoder_of(folder).eval()
    front_end, transformer = peer.model[0], peer.model[1].transformer
    peer.normalizer.glob_mean, peer.normalizer.glob_std = torch.zeros(1), torch.ones(1)

    @torch.no_grad()
    def run() -> np.ndarray:
        x = front_end(peer.features(torch.from_numpy(audio)[None].to(DEVICE)))
        context = transformer.make_streaming_context(DynChunkTrainConfig(size, left))
        parts = [transformer.encode_streaming(chunk, context).cpu() for chunk in x.split(size, 1)]
        return torch.cat(parts, 1)[0].numpy()

    return run


def search(folder: Path, encoded: np.ndarray, beam: int, with_lm: bool) -> Callable[[], Any]:
    searcher = exported(folder).hparams.decoder.to(DEVICE)
    searcher.beam_size, given = beam, torch.from_numpy(encoded).to(DEVICE)
    if not with_lm:
        del searcher.scorer.full_scorers["rnnlm"]
    whole = torch.ones(len(given), device=DEVICE)
    return torch.no_grad()(lambda: searcher(given, whole)[2].cpu().numpy().ravel())


def main(name: str, model: str, audio: str, out: str) -> None:
    paths = sorted(Path(audio).glob("*.flac"))
    Path(out).mkdir()
    for path, result in zip(paths, job(name, Path(model), paths, check=False)(), strict=True):
        if name == "embed":
            np.save(Path(out, path.stem), result)
        elif name == "enhance":
            soundfile.write(Path(out, f"{path.stem}.wav"), result, 16000, "FLOAT")
        else:
            print(path, result, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
