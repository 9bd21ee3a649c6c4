"""Times CTC fine-tuning and greedy transcription beside the installed SpeechBrain, in fp32.

    python -m benchmarks.ctc update [--preset small]
    python -m benchmarks.ctc transcribe SPEECH [--preset small | --run RUN] [--clips N]

SPEECH is a folder of 16 kHz FLAC. The peer loads our export, so both sides have the same weights.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
import soundfile

from benchmarks import sides

RATE = 16000
# Sorted by length, up to this much padded audio a batch, at which the peer is fastest.
PEER_BATCH_SECONDS = 30
_LETTERS_A_SECOND = 14


def write_tokens(assets: Path) -> None:
    from bestrq_jax.data.tokenizer import characters

    characters([ascii_uppercase + "'"]).save(assets)


def examples(args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    audio = rng.normal(0, 0.1, (args.rows, round(RATE * args.seconds))).astype(np.float32)
    return audio, rng.integers(1, 29, (args.rows, round(_LETTERS_A_SECOND * args.seconds)))


def our_update(run: Path, args: argparse.Namespace) -> sides.Job:
    from bestrq_jax.training.saved import open_saved

    saved, (audio, tokens) = open_saved(run, precision="fp32"), examples(args)
    rows = [
        saved.task.augmenter.example(wave, np.random.default_rng(index), True)
        | {"tokens": labels, "length": np.array(len(labels))}
        for index, (wave, labels) in enumerate(zip(audio, tokens, strict=True))
    ]
    return sides.our_update(saved.task, rows, audio.shape[1], saved.weights)


def peer_update(export: Path, args: argparse.Namespace) -> sides.Job:
    import torch
    from speechbrain.augment.augmenter import Augmenter
    from speechbrain.augment.time_domain import DropChunk, DropFreq, SpeedPerturb
    from speechbrain.inference.ASR import EncoderASR
    from speechbrain.nnet.losses import ctc_loss

    peer = EncoderASR.from_hparams(str(export), freeze_params=False).train()
    steps = [SpeedPerturb(RATE, [95, 100, 105]), DropFreq(), DropChunk(1000, 2000, 1, 5)]
    augment = Augmenter(concat_original=True, augmentations=steps)
    parts = (peer.hparams.model, peer.hparams.pt_model)
    optimisers = [torch.optim.AdamW(part.parameters(), 1e-4, weight_decay=1e-3) for part in parts]
    (audio, tokens), ones = map(torch.from_numpy, examples(args)), torch.ones(args.rows)

    def update() -> float:
        waves, lengths = augment(audio, ones)
        labels = map(augment.replicate_labels, (tokens, ones))
        loss = ctc_loss(peer.mods.encoder(waves, lengths), next(labels), lengths, next(labels), 0)
        loss.backward()
        for part, optimiser in zip(parts, optimisers, strict=True):
            torch.nn.utils.clip_grad_norm_(part.parameters(), 5)
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()

    return update


def our_transcription(run: Path, paths: Sequence[Path]) -> sides.Job:
    import bestrq_jax

    model = bestrq_jax.load(run, precision="fp32")
    return lambda: list(map(str, model.transcribe(paths, beam=1)))


def peer_transcription(export: Path, paths: Sequence[Path], *, check: bool = True) -> sides.Job:
    """With `check`, the first pass is unbatched, since padding changes the peer's transcripts."""
    import torch
    from speechbrain.decoders import ctc_greedy_decode
    from speechbrain.inference.ASR import EncoderASR

    peer = EncoderASR.from_hparams(str(export))
    # A searcher is a submodule, whose place a function cannot take.
    del peer.decoding_function
    peer.decoding_function = peer.hparams.decoding_function = partial(ctc_greedy_decode, blank_id=0)
    budgets = iter([0] * check)

    @torch.inference_mode()
    def transcribe() -> list[str]:
        texts = {}
        for batch in _by_length(paths, next(budgets, PEER_BATCH_SECONDS)):
            waves = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in batch]
            audio = torch.nn.utils.rnn.pad_sequence(waves, batch_first=True)
            shares = torch.tensor([len(wave) / audio.shape[1] for wave in waves])
            texts.update(zip(batch, peer.transcribe_batch(audio, shares)[0], strict=True))
        return [" ".join(texts[path].split()) for path in paths]

    return transcribe


def _by_length(paths: Sequence[Path], seconds: float) -> Iterator[list[Path]]:
    samples = {path: soundfile.info(path).frames for path in paths}
    left = sorted(paths, key=lambda path: -samples[path])
    while left:
        rows = max(1, int(seconds * RATE // samples[left[0]]))
        yield left[:rows]
        left = left[rows:]


def _within(cer: float, ours: Any, theirs: Any) -> bool:
    from bestrq_jax.decoding.errors import error_rates

    return len(ours) > 0 and error_rates(ours, theirs)["cer"] <= cer


def _same_lines(ours: str, theirs: str) -> bool:
    """Loosely, as the peer's batches change its transcripts."""
    texts = [line.partition("\t")[2] for line in ours.splitlines()]
    return _within(0.25, texts, theirs.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("update", "transcribe", "peer"))
    parser.add_argument("speech", nargs="?", type=Path)
    parser.add_argument("--preset", default="", help="default: the recipe's size")
    parser.add_argument("--run", type=Path, help="a trained run; for the peer, its export")
    parser.add_argument("--clips", type=int, help="default: all")
    parser.add_argument("--rows", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    paths = sorted(args.speech.rglob("*.flac"))[: args.clips] if args.speech else []
    if args.part == "peer":
        print(*peer_transcription(args.run, paths, check=False)(), sep="\n")
        return
    if args.part == "transcribe" and not paths:
        sys.exit("Give a folder of FLAC files.")

    with tempfile.TemporaryDirectory() as scratch:
        run, export = args.run or Path(scratch, "run"), Path(scratch, "export")
        if not args.run:
            # The recipe's augmentation, whatever the preset.
            recipe = {
                f"augment.{key}": True for key in ("keep_originals", "drop_freq", "drop_chunk")
            }
            recipe |= {"augment.time_drop": False, "augment.freq_drop": False}
            recipe |= {"augment.speeds": "95,100,105", "model.freeze": "nothing"}
            recipe |= {"train.precision": "fp32"}
            sides.apart(sides.untrained_run, run, f"ctc:{args.preset}", recipe, write_tokens)
        sides.bestrq("export", run, "--out", export, "--format=torch")
        print(sides.HEADER)
        if args.part == "update":
            sides.compare(
                f"An update of {args.rows} x {args.seconds:g} s, with copies",
                partial(our_update, run, args),
                partial(peer_update, export, args),
                # Each side draws its own dropout and augmentation.
                same=partial(np.isclose, rtol=0.1),
                rounds=args.rounds,
                training=True,
            )
            return
        name = f"{len(paths)} clips, {sum(soundfile.info(path).duration for path in paths):.0f} s"
        sides.compare(
            f"Transcribing {name}",
            partial(our_transcription, run, paths),
            partial(peer_transcription, export, paths),
            same=partial(_within, 0.001),
            rounds=args.rounds,
        )
        sides.compare_commands(
            "The whole command",
            ["transcribe", run, *paths, "--beam=1", "--precision=fp32"],
            ["-m", "benchmarks.ctc", "peer", args.speech, "--run", export, "--clips", len(paths)],
            same=_same_lines,
        )


if __name__ == "__main__":
    main()
