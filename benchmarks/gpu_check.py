"""The first thing to run on a new GPU: correctness in three precisions, then the recipe's speed.

    python -m benchmarks.gpu_check

It needs no data, uses the first visible GPU, and gives up after eight minutes. SpeechBrain is
timed too if it is installed.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import gpu_checks, models, sides, updates
from benchmarks.gpu_checks import CASES, Case
from benchmarks.sides import OURS, PEER
from bestrq_jax.data.parallel import usable_cores

# Relative errors of the loss and of the whole gradient, against fp32 on the CPU.
TOLERANCES = {"fp32": (1e-4, 5e-3), "bf16": (1e-2, 0.2), "fp16": (2e-3, 5e-2)}
LIMIT_SECONDS = 470


def _device() -> tuple[str, str]:
    import jax

    return jax.default_backend(), f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def correctness(platform: str, cases: list[Case]) -> Iterator[tuple[Case | None, bool]]:
    """Prints each check as it ends, and gives its case and whether it held."""

    def verdict(name: str, found: Future, judge: Callable) -> bool:
        try:
            passed, figures = judge(found.result())
        except Exception as error:
            passed, figures = False, f"{type(error).__name__}: {error}".replace("\n", " ")[:300]
        print(f"| {name} | {figures} | {'ok' if passed else 'FAILED'} |", flush=True)
        return passed

    def beside(reference: Future, precision: str, found: tuple) -> tuple[bool, str]:
        pairs = zip(found, reference.result(), strict=True)
        errors = [np.linalg.norm(ours - plain) / np.linalg.norm(plain) for ours, plain in pairs]
        passed = all(np.less_equal(errors, TOLERANCES[precision]))
        return passed, "loss {:.1e}, gradient {:.1e}".format(*errors)

    def within(found: dict) -> tuple[bool, str]:
        figures = "; ".join(f"{name} {error:.1e}" for name, (error, _) in found.items())
        return all(error <= most for error, most in found.values()), figures

    print("| Check | Error | |\n|---|---|---|")
    # Compiling takes the time, so the checks share the GPU.
    with ThreadPoolExecutor(max(2, min(12, usable_cores() - 2))) as pool:
        start = partial(pool.submit, sides.apart, gpu_checks.loss_and_gradient)
        promises = pool.submit(sides.apart, gpu_checks.promises, platform)
        specs = dict.fromkeys(case.spec for case in cases)
        references = {spec: start(Case(spec), "fp32", "cpu") for spec in specs}
        runs = {(case, p): start(case, p, platform) for case in cases for p in TOLERANCES}
        yield None, verdict("Promises", promises, within)
        for (case, precision), run in runs.items():
            judge = partial(beside, references[case.spec], precision)
            yield case, verdict(f"{case}, {precision}", run, judge)


def speed(folder: Path, spec: str, rows: int, repeats: int, fused: bool) -> bool:
    """Returns whether all sides had the same first loss, but for their masks and dropout."""
    has_peer = importlib.util.find_spec("speechbrain") is not None
    sides.apart(models.make if has_peer else models.make_run, folder, spec)
    batch = updates.draw_batch(np.random.default_rng(0), spec, rows, 16, None)
    ours, theirs = (
        partial(side, folder, batch, repeats, precision="bf16")
        for side in (updates.ours, updates.theirs)
    )
    first = {OURS: ours}
    first |= {f"{OURS}, fused attention": partial(ours, fused_attention=True)} if fused else {}
    # Compiling the peer is slow, so it comes last, with ours again beside it.
    compiled = {OURS: ours, f"{PEER}, torch.compile": partial(theirs, compiled=True)}
    print(f"\nAn update of `{spec}` on {rows} x 16 s in bf16.\n")
    print("| Side | Audio s/s (range) | Peak GB | Ratio of ours |\n|---|---|---|---|")
    losses = []
    for setups in [first | {PEER: theirs}, compiled] if has_peer else [first]:
        measured, rates = sides.time_jobs(setups, rounds=3, training=True), {}
        for side, timings in measured.timings.items():
            each = [16 * rows * repeats / timing.seconds for timing in timings]
            rates[side], ends = statistics.mean(each), f"{min(each):,.0f}-{max(each):,.0f}"
            cells = f"{rates[side]:,.0f} ({ends})", f"{timings[-1].gigabytes:.1f}"
            print(f"| {side} | {' | '.join(cells)} | {rates[OURS] / rates[side]:.2f} |", flush=True)
        losses += measured.results
    if not has_peer:
        print("\nSpeechBrain is not installed, so it was not timed.")
    return all(math.isclose(loss, losses[0], rel_tol=0.02) for loss in losses)


def _give_up(*_: object) -> None:
    print(f"\nOut of time after {LIMIT_SECONDS} s. The rest did not run.", flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU, with a small model and no time limit"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds it")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    backend, device = sides.apart(_device)
    if not args.rehearse:
        if backend != "gpu":
            sys.exit("JAX sees no GPU. Install the cuda13 or cuda12 extra, or pass --rehearse.")
        signal.signal(signal.SIGALRM, _give_up)
        signal.alarm(LIMIT_SECONDS)
    print(f"{device}\n")
    cases = [case for case in CASES if args.only in str(case)]
    checks = correctness("cpu" if args.rehearse else "cuda", cases)
    failed = [case for case, passed in checks if not passed]
    sizes = ("bestrq:demo", 1, 2) if args.rehearse else ("bestrq", 25, 20)
    with tempfile.TemporaryDirectory() as folder:
        agreed = speed(Path(folder), *sizes, fused=not any(case and case.fused for case in failed))
    if failed or not agreed:
        sys.exit(f"{len(failed)} checks failed." if failed else "The timed sides disagreed.")


if __name__ == "__main__":
    main()
