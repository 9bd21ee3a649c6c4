"""Times one pretraining update, from waveform to new weights, beside the installed SpeechBrain's.

    python -m benchmarks.train_step [--preset small] [--precision bf16] [--rows 4] [--seconds 16]

Each side lives in a process of its own, with every core, and they take turns. Both have the same
model, precision, dropout, masked share and chunking, which alternates between full context and
chunks as training does. The peer runs twice: as installed, and with our allocator settings.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bestrq_jax.cli.runtime import keep_freed_memory, prepare_process
from bestrq_jax.training.config import read_config

Chunks = tuple[int, int] | None
Update = Callable[[Chunks], float]

CHUNKINGS: tuple[Chunks, ...] = (None, (16, 8))
OURS, PEER, TUNED_PEER = "bestrq_jax", "SpeechBrain", "SpeechBrain, our allocator settings"

_update: Update


def our_update(args: argparse.Namespace, audio: np.ndarray) -> Update:
    import jax
    import jax.numpy as jnp

    from bestrq_jax.data.loader import blank_batch
    from bestrq_jax.data.plan import EvaluationPlan
    from bestrq_jax.models.conformer import UNLIMITED
    from bestrq_jax.tasks.pretraining import Pretraining
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.memory import first_try_seconds, layout_of
    from bestrq_jax.training.steps import REQUESTS, Steps

    config = read_config(f"bestrq:{args.preset}", {"train.precision": args.precision}).config
    task, devices = Pretraining(config, Path()), Devices()
    steps = Steps(task, config, devices)
    rows, samples = audio.shape
    plan = EvaluationPlan(np.full(rows, samples), 1)
    each = layout_of(plan, first_try_seconds(), devices).rows[0] * devices.count
    batch = blank_batch(task, samples, rows + -rows % each)
    for index, row in enumerate(audio):
        for name, value in task.example(row, np.random.default_rng(index), training=True).items():
            batch[name][(index, *map(slice, value.shape))] = value
    weights, state = steps.initial_weights(np.uint32(0)), steps.initial_state()
    gradients = steps.zero_gradients()

    def update(chunks: Chunks) -> float:
        nonlocal weights, state, gradients
        batch["chunk_size"][:], batch["left_chunks"][:] = chunks or (UNLIMITED, UNLIMITED)
        sums = []
        for start in range(0, rows, each):
            call = devices.place({name: x[start : start + each] for name, x in batch.items()})
            where = np.array([0, 1, start, 0], np.uint32)
            gradients, more = steps.accumulate(weights, gradients, call, state["loss_scale"], where)
            sums.append(more)
        total = jax.tree.map(lambda *parts: sum(parts, jnp.float32(0)), *sums)
        requests = devices.place(np.zeros((devices.count, REQUESTS), np.float32))
        weights, state, gradients, outcome = jax.block_until_ready(
            steps.apply(weights, state, gradients, total, requests, np.full(2, 1e-4, np.float32))
        )
        loss = outcome.sums.metrics["loss"]
        return float(loss.total / loss.weight)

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


def set_up(side: str, args: argparse.Namespace) -> None:
    """Builds a side, and warms it up with each chunking."""
    global _update
    if side == OURS:
        prepare_process(training=True)
    elif side == TUNED_PEER:
        keep_freed_memory()
    shape = (args.rows, round(16000 * args.seconds))
    audio = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
    _update = (our_update if side == OURS else peer_update)(args, audio)
    for chunks in CHUNKINGS:
        _update(chunks)


def timed(chunks: Chunks) -> float:
    began = time.perf_counter()
    if not np.isfinite(_update(chunks)):
        raise RuntimeError("the loss is not finite")
    return time.perf_counter() - began


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", default="", help="default: the recipe's size")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=2, help="of one update with each chunking")
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        sides = {
            side: stack.enter_context(ProcessPoolExecutor(1, spawn))
            for side in (OURS, PEER, TUNED_PEER)
        }
        for side, pool in sides.items():
            pool.submit(set_up, side, args).result()
        times: dict[str, list[float]] = {side: [] for side in sides}
        for chunks in CHUNKINGS * args.rounds:
            for side, pool in sides.items():
                times[side].append(pool.submit(timed, chunks).result())
        print("| Side | Update, s (range) | Audio s/s | Peak host GB | Ratio |")
        print("|---|---|---|---|---|")
        for side, pool in sides.items():
            mean, peak = statistics.mean(times[side]), pool.submit(peak_gigabytes).result()
            print(
                f"| {side} | {mean:.2f} ({min(times[side]):.2f}-{max(times[side]):.2f})"
                f" | {args.rows * args.seconds / mean:.1f} | {peak:.1f}"
                f" | {mean / statistics.mean(times[OURS]):.2f} |"
            )


if __name__ == "__main__":
    main()
