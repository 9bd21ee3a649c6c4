"""What the jobs of one benchmark run share: its options, its scratch folder and its table."""

import statistics
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models, sides
from benchmarks.sides import OURS, PEER, TUNED_PEER, Measured, Setup, Timing

HEADER = (
    "| Job | Input | Ours, s | SpeechBrain, s | Ratio | At first use | Peak GB | Matrix rate |\n"
    + "|---" * 8
    + "|"
)


@dataclass
class Bench:
    scratch: Path
    seed: int = 0
    rounds: int = 2
    sizes: Sequence[str] = ("small", "large")
    epochs: int = 1
    tuned: bool = False
    speech: Path | None = None
    failed: list[str] = field(default_factory=list)
    _numbers: count = field(default_factory=count)

    def rng(self, *names: str) -> np.random.Generator:
        """A job's draws do not depend on which other jobs run."""
        return np.random.default_rng([self.seed, *(zlib.crc32(name.encode()) for name in names)])

    def new_folder(self) -> Path:
        return self.scratch / str(next(self._numbers))

    def model(self, spec: str) -> Path:
        """A folder with an untrained `run` and its `export`."""
        if not (folder := self.scratch / spec.replace(":", "-").replace(",", "-")).exists():
            sides.apart(models.make, folder, spec)
        return folder

    def time_jobs(self, ours: Setup, peer: Setup, *, training: bool = False) -> Measured:
        setups = {OURS: ours, PEER: peer} | ({TUNED_PEER: peer} if self.tuned else {})
        return sides.time_jobs(setups, rounds=self.rounds, training=training)

    def row(
        self,
        job: str,
        given: str,
        measured: Measured,
        same: Callable[[Any, Any], bool],
        precision: str = "fp32",
    ) -> None:
        """Prints a line for each peer. Where two figures share a cell, ours is the first."""
        if not same(measured.ours, measured.theirs):
            self.failed.append(job)
            print(f"| {job} | {given} | The sides did not compute the same. |", flush=True)
            print(f"ours: {measured.ours}\ntheirs: {measured.theirs}"[:2000], file=sys.stderr)
            return
        ours, first = measured.timings[OURS], measured.first_use
        for side, theirs in measured.timings.items():
            if side == OURS:
                continue
            name = job if side == PEER else f"{job}, against {side}"
            seconds = [statistics.mean(t.seconds for t in each) for each in (ours, theirs)]
            cells = [
                name,
                given,
                _seconds(ours),
                _seconds(theirs),
                f"{seconds[1] / seconds[0]:.2f}",
            ]
            cells.append(f"{seconds[1] / first.seconds:.2f}" if first else "")
            cells.append(" / ".join(f"{max(t.gigabytes for t in e):.1f}" for e in (ours, theirs)))
            least = measured.operations and measured.operations / matrix_rate(precision)
            cells.append(" / ".join(f"{least / each:.0%}" for each in seconds if least))
            print(f"| {' | '.join(cells)} |", flush=True)


@cache
def matrix_rate(precision: str) -> float:
    """Operations a second in a large product, by the faster of JAX and PyTorch."""
    return max(sides.apart(_rate, library, precision) for library in ("jax", "torch"))


def _rate(library: str, precision: str) -> float:
    name = {"fp32": "float32", "bf16": "bfloat16"}[precision]
    if library == "jax":
        import jax

        from bestrq_jax.models.primitives import product

        size = 2048 if jax.default_backend() == "cpu" else 8192
        x, square = jax.random.normal(jax.random.key(0), (size, size), name), jax.jit(product)
    else:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        size = 2048 if device == "cpu" else 8192
        x, square = torch.randn(size, size, dtype=getattr(torch, name), device=device), torch.mm
    times = []
    while sum(times) < 2 or len(times) < 5:
        began = time.perf_counter()
        square(x, x)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def _seconds(timings: Sequence[Timing]) -> str:
    seconds = [timing.seconds for timing in timings]
    ends = f" ({min(seconds):.3g}-{max(seconds):.3g})" * (len(seconds) > 1)
    return f"{statistics.mean(seconds):.3g}{ends}"
