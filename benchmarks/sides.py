"""Timing a job beside SpeechBrain's. Each side has a process and every core, and they take turns.

Importing this loads neither JAX nor PyTorch.
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bestrq_jax.cli.runtime import keep_freed_memory, prepare_process

Job = Callable[[], Any]
Setup = Callable[[], Job]
"""Builds a side's job in its own process, so it must be picklable, as a `partial` is."""
Same = Callable[[Any, Any], bool]

OURS, PEER, TUNED_PEER = "bestrq_jax", "SpeechBrain", "with our allocator settings"
HEADER = "| Job | Side | Seconds (range) | Peak GB | Ratio |\n|---|---|---|---|---|"

_job: Job


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    result: Any


def compare(
    name: str,
    ours: Setup,
    peer: Setup,
    *,
    same: Same,
    rounds: int = 3,
    training: bool = False,
    tuned: bool = True,
) -> None:
    """Prints rows under `HEADER`. Each job first runs once untimed; `same` judges those results.

    With `tuned`, the peer also runs with the allocator settings that our commands make.
    """
    setups = {OURS: ours, PEER: peer} | ({TUNED_PEER: peer} if tuned else {})
    with ExitStack() as stack:
        pools = {side: stack.enter_context(_process()) for side in setups}
        first = {
            side: pools[side].submit(_set_up, side, setup, training).result()
            for side, setup in setups.items()
        }
        _require(same(first[OURS], first[PEER]), name)
        turns = [
            {side: pools[side].submit(_timed).result() for side in pools} for _ in range(rounds)
        ]
    _print(name, {side: [turn[side] for turn in turns] for side in setups})


def compare_commands(
    name: str, ours: Sequence[object], peer: Sequence[object], *, same: Same, rounds: int = 1
) -> None:
    """Times whole processes: the words after `bestrq`, against those after `python`.

    `same` judges their standard outputs. Our first use has an empty compilation cache.
    """
    with tempfile.TemporaryDirectory() as cache:
        first = bestrq(*ours, cache=cache)
        turns = [(bestrq(*ours, cache=cache), python(*peer)) for _ in range(rounds)]
    _require(same(first.result, turns[0][1].result), name)
    warm, theirs = map(list, zip(*turns, strict=True))
    _print(name, {OURS: warm, PEER: theirs})
    _print(f"{name}, first use", {OURS: [first], PEER: theirs})


def bestrq(*words: object, cache: str | None = None) -> Timing:
    return python("-m", "bestrq_jax", *words, cache=cache)


def python(*words: object, cache: str | None = None) -> Timing:
    environment = os.environ | ({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {})
    command, began = [sys.executable, *map(str, words)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Timing(time.perf_counter() - began, usage.ru_maxrss / 1e6, output)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with _process() as pool:
        return pool.submit(function, *arguments).result()


def untrained_run(
    path: Path,
    spec: str,
    overrides: Mapping[str, Any] | None = None,
    fill: Callable[[Path], None] | None = None,
) -> None:
    """A run with first weights. `fill` writes its assets. Call it `apart`, as it imports JAX."""
    from bestrq_jax.training.checkpoints import Checkpoints, Progress
    from bestrq_jax.training.config import read_config
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.run import Run
    from bestrq_jax.training.steps import Steps
    from bestrq_jax.training.task_code import task_class

    request, run = read_config(spec, overrides), Run(path)
    run.claim(config=request.name, presets=request.presets, command="")
    if fill:
        fill(run.assets)
    task = task_class(request.config.task, trust_code=True)(request.config, run.assets)
    run.write_config(request.config)
    checkpoints = Checkpoints(run.checkpoints)
    weights = Steps(task, request.config, Devices()).initial_weights(np.uint32(0))
    checkpoints.save(Progress(), model=weights)
    checkpoints.wait()


def our_update(
    task: Any, rows: Sequence[Mapping[str, np.ndarray]], samples: int, weights: Any = None
) -> Callable[..., float]:
    """One update on loaded `rows` of up to `samples`, cut into calls as training would.

    It returns the loss, and its keyword arguments replace entries of the batch.
    """
    import jax

    from bestrq_jax.data.loader import blank_batch
    from bestrq_jax.data.plan import EvaluationPlan
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.memory import first_try_seconds, layout_of
    from bestrq_jax.training.steps import REQUESTS, Steps

    steps = Steps(task, task.config, devices := Devices())
    plan = EvaluationPlan(np.full(len(rows), samples), 1)
    seconds = task.config.train.seconds_per_device or first_try_seconds()
    each = layout_of(plan, seconds, devices).rows[0] * devices.count
    batch = blank_batch(task, samples, len(rows) + -len(rows) % each)
    for index, row in enumerate(rows):
        for key, value in row.items():
            batch[key][(index, *map(slice, value.shape))] = value
    weights = steps.initial_weights(np.uint32(0)) if weights is None else steps.put(weights)
    state, gradients = steps.initial_state(), steps.zero_gradients()
    rates = np.full(2, 1e-4, np.float32)

    def update(**changes: Any) -> float:
        nonlocal weights, state, gradients
        for key, value in changes.items():
            batch[key][:] = value
        sums = []
        for start in range(0, len(rows), each):
            call = devices.place({key: x[start : start + each] for key, x in batch.items()})
            where = np.array([0, 1, start, 0], np.uint32)
            gradients, more = steps.accumulate(weights, gradients, call, state["loss_scale"], where)
            sums.append(more)
        total = jax.tree.map(lambda first, *rest: sum(rest, first), *sums)
        requests = devices.place(np.zeros((devices.count, REQUESTS), np.float32))
        weights, state, gradients, outcome = jax.block_until_ready(
            steps.apply(weights, state, gradients, total, requests, rates)
        )
        loss = outcome.sums.metrics["loss"]
        return float(loss.total / loss.weight)

    return update


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _set_up(side: str, setup: Setup, training: bool) -> Any:
    global _job
    if side == OURS:
        prepare_process(training=training)
    elif side == TUNED_PEER:
        keep_freed_memory()
    _job = setup()
    return _job()


def _timed() -> Timing:
    began = time.perf_counter()
    _job()
    seconds = time.perf_counter() - began
    return Timing(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, None)


def _require(same: bool, name: str) -> None:
    if not same:
        sys.exit(f"{name}: the two sides did not compute the same.")


def _print(name: str, timings: Mapping[str, Sequence[Timing]]) -> None:
    ours = statistics.mean(timing.seconds for timing in timings[OURS])
    for side, each in timings.items():
        seconds = [timing.seconds for timing in each]
        mean, peak = statistics.mean(seconds), max(timing.gigabytes for timing in each)
        spread = f" ({min(seconds):.3g}-{max(seconds):.3g})" * (len(each) > 1)
        job, ratio = (name, "") if side == OURS else ("", f"{mean / ours:.2f}")
        print(f"| {job} | {side} | {mean:.3g}{spread} | {peak:.1f} | {ratio} |", flush=True)
