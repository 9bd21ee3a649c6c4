"""Counts the transcripts of an attention recogniser that SpeechBrain repeats from its export.

python -m benchmarks.same_transcripts RUN DATA
"""

import argparse
import tempfile
from pathlib import Path

import torch
from speechbrain.inference.ASR import EncoderDecoderASR

import bestrq_jax
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.training.exporting import export_run


def agreement(run: Path, data: str, folder: Path) -> None:
    """SpeechBrain takes one utterance at a time, as padding changes its results."""
    export_run(run, folder, suffixes=[".ckpt"])
    peer, corpus = EncoderDecoderASR.from_hparams(str(folder)), load_corpus(data)
    audio, same = [utterance.read() for utterance in corpus], 0
    found = bestrq_jax.load(run).transcribe(audio, window_seconds=300)
    for utterance, samples, ours in zip(corpus, audio, found, strict=True):
        [theirs], _ = peer.transcribe_batch(torch.tensor(samples)[None], torch.ones(1))
        same += (equal := theirs.split() == ours.split())
        if not equal:
            print(f"{utterance.id}\t{ours}\t{theirs}" + "\tunfinished" * (not ours.finished))
    print(f"{same} of {len(corpus)} transcripts are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("data", help="a manifest or a folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        agreement(args.run, args.data, Path(folder))


if __name__ == "__main__":
    main()
