"""Timing a job beside SpeechBrain's. Each side has a process and every core, and they take turns.

Importing this loads neither JAX nor PyTorch.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bestrq_jax.cli.runtime import keep_freed_memory, prepare_process

Job = Callable[[], Any]
Setup = Callable[[], Job]
"""Builds a side's job in its own process, so it must be picklable, as a `partial` is."""

OURS, PEER, TUNED_PEER = "bestrq_jax", "SpeechBrain", "SpeechBrain with our allocator settings"

_job: Job


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    result: Any = None


class Measured(NamedTuple):
    timings: Mapping[str, Sequence[Timing]]
    """By side."""
    ours: Any
    theirs: Any
    """What each side computed, in a pass that was not timed."""
    operations: float = 0
    """Those of the peer's products, as PyTorch counts them."""
    first_use: Timing | None = None
    """Ours, with an empty compilation cache."""
    results: Sequence[Any] = ()
    """Those of all sides."""


def time_jobs(setups: Mapping[str, Setup], *, rounds: int, training: bool = False) -> Measured:
    """A side is one of ours if its name starts with `OURS`."""
    with ExitStack() as stack:
        pools = {side: stack.enter_context(_process()) for side in setups}
        started = {
            side: pools[side].submit(_set_up, side, setups[side], training) for side in pools
        }
        first = {side: future.result() for side, future in started.items()}
        turns = [{s: pools[s].submit(_timed).result() for s in pools} for _ in range(rounds)]
    timings = {side: [turn[side] for turn in turns] for side in setups}
    results = [result for result, _ in first.values()]
    return Measured(timings, first[OURS][0], *first.get(PEER, [None]), results=results)


def time_commands(
    ours: Callable[[], Sequence[object]],
    peer: Callable[[], Sequence[object]],
    *,
    rounds: int,
    until: str | None = None,
) -> Measured:
    """Whole processes. The functions give the words after `bestrq`, and those after `python`."""
    with tempfile.TemporaryDirectory() as cache:
        options = {"cache": cache, "until": until, "quiet": True}
        first = bestrq(*ours(), **options)
        turns = [(bestrq(*ours(), **options), python(*peer(), **options)) for _ in range(rounds)]
    warm, theirs = zip(*turns, strict=True)
    return Measured({OURS: warm, PEER: theirs}, warm[-1].result, theirs[-1].result, 0, first)


def bestrq(*words: object, **options: Any) -> Timing:
    return python("-m", "bestrq_jax", *words, **options)


def python(
    *words: object, cache: str | None = None, until: str | None = None, quiet: bool = False
) -> Timing:
    """The result is the standard output or, with `until`, the first message that holds that."""
    _forget_peak()
    environment = os.environ | ({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {})
    command, began = [sys.executable, *map(str, words)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        streams = {"stdout": subprocess.PIPE, "stderr": log if quiet else None}
        if until:
            streams["stderr"] = subprocess.STDOUT
        with subprocess.Popen(command, text=True, env=environment, **streams) as process:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if until and until in line:
                    process.kill()
                    break
            _, process.returncode, usage = os.wait4(process.pid, 0)
        reached = until and lines and until in lines[-1]
        if (until or process.returncode) and not reached:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{''.join(lines[-20:])}{log.read()}")
    result = lines[-1] if until else "".join(lines)
    return Timing(time.perf_counter() - began, usage.ru_maxrss / 1e6, result)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with _process() as pool:
        return pool.submit(function, *arguments).result()


def _forget_peak() -> None:
    """On Linux, a child's peak memory starts at its parent's."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _process() -> ProcessPoolExecutor:
    _forget_peak()
    # Both sides may be on one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _set_up(side: str, setup: Setup, training: bool) -> tuple[Any, float]:
    global _job
    if side.startswith(OURS):
        prepare_process(training=training)
    elif side == TUNED_PEER:
        keep_freed_memory(training=training)
    _job = setup()
    if side != PEER:
        return _job(), 0
    from benchmarks.peer_tasks import counting

    with counting() as counter:
        return _job(), counter.get_total_flops()


def _timed() -> Timing:
    """A short job is repeated. The other side's threads spin for a moment after its turn."""
    time.sleep(0.25)
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 0.5:
        _job()
        count += 1
    return Timing(seconds / count, _peak_bytes() / 1e9)


def _peak_bytes() -> int:
    """On the GPU, if this side uses one."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if (jax := sys.modules.get("jax")) and (statistics := jax.local_devices()[0].memory_stats()):
        return statistics["peak_bytes_in_use"]
    return 1000 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
