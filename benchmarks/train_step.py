"""Times one pretraining update, from waveform to new weights, beside the installed SpeechBrain's.

    python -m benchmarks.train_step [--preset small] [--precision bf16] [--rows 4] [--seconds 16]

Each side lives in a process of its own, with every core, and they take turns. Both have the same
model, precision, dropout, masked share and chunking, which alternates between full context and
chunks as training does. The peer runs twice: as installed, and with our allocator settings.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import sides
from bestrq_jax.training.config import read_config

Chunks = tuple[int, int] | None
Update = Callable[[Chunks], float]

CHUNKINGS: tuple[Chunks, ...] = (None, (16, 8))


def our_update(args: argparse.Namespace, audio: np.ndarray) -> Update:
    from bestrq_jax.models.conformer import UNLIMITED
    from bestrq_jax.tasks.pretraining import Pretraining

    config = read_config(f"bestrq:{args.preset}", {"train.precision": args.precision}).config
    task = Pretraining(config, Path())
    rows = [task.example(row, np.random.default_rng(i), True) for i, row in enumerate(audio)]
    step = sides.our_update(task, rows, audio.shape[1])

    def update(chunks: Chunks) -> float:
        size, left = chunks or (UNLIMITED, UNLIMITED)
        return step(chunk_size=size, left_chunks=left)

    return update


def peer_update(args: argparse.Namespace, audio: np.ndarray) -> Update:
    import torch

    from benchmarks.peer import STACKED, Peer

    config = read_config(f"bestrq:{args.preset}").config
    train, device = config.train, "cuda" if torch.cuda.is_available() else "cpu"
    peer = Peer(config.model).to(device).train()
    optimiser = torch.optim.AdamW(
        peer.parameters(), 1e-4, train.betas, train.epsilon, train.weight_decay
    )
    frames = -(-(audio.shape[1] // 160 + 1) // STACKED)
    masked = round(config.model.mask_share * frames)

    def update(chunks: Chunks) -> float:
        positions = torch.randperm(frames, device=device)[:masked].sort().values
        noise = torch.randn(len(audio), STACKED * masked, config.model.mels, device=device)
        waves, lengths = torch.from_numpy(audio).to(device), torch.ones(len(audio), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=args.precision == "bf16"):
            loss = peer.loss(waves, positions, config.model.mask_noise * noise, lengths, chunks)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), train.clip_norm)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return update


def both_chunkings(make: Callable[..., Update], args: argparse.Namespace) -> sides.Job:
    shape = (args.rows, round(16000 * args.seconds))
    update = make(args, np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32))
    return lambda: [update(chunks) for chunks in CHUNKINGS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", default="", help="default: the recipe's size")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=2, help="of one update with each chunking")
    args = parser.parse_args()
    print(sides.HEADER)
    sides.compare(
        f"Two updates of {args.rows} x {args.seconds:g} s",
        partial(both_chunkings, our_update, args),
        partial(both_chunkings, peer_update, args),
        # The sides draw their own weights and masks, so only the level of the loss can agree.
        same=lambda ours, theirs: np.allclose(ours[0], theirs[0], rtol=0.05),
        rounds=args.rounds,
        training=True,
    )


if __name__ == "__main__":
    main()
