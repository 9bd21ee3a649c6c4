"""Choosing how much audio goes on a device at a time, and proving before step 1 that it fits."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.loader import CALLS_AHEAD, Layout, blank_batch, rows_per_device
from bestrq_jax.data.plan import EvaluationPlan, Plan
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training.devices import Devices, with_shardings
from bestrq_jax.training.steps import REQUESTS, Steps
from bestrq_jax.training.units import units_of


def first_try_seconds(task: Task) -> float:
    return task.cpu_seconds if jax.default_backend() == "cpu" else 800.0


def layout_of(plan: Plan, seconds_per_device: float, devices: Devices) -> Layout:
    rows = [rows_per_device(bucket, seconds_per_device, devices.count) for bucket in plan.buckets]
    return Layout(rows, devices.count, devices.local)


def fit_seconds(steps: Steps, plans: Sequence[Plan], asked: float | None) -> float:
    """`asked`, or else the first of some falling sizes, once the compiler says that it fits.

    The compilations are those that the run needs anyway.
    """
    available = steps.devices.memory()
    seconds = asked or first_try_seconds(steps.task)
    while True:
        needed, rows, samples = max(
            (_bytes(steps, plan, rows, samples), rows, samples)
            for plan in plans
            for rows, samples in _largest_shapes(plan, layout_of(plan, seconds, steps.devices))
        )
        if needed <= available:
            return seconds
        held = rows * samples / SAMPLE_RATE
        if asked is None and rows > 1:
            seconds = min(seconds, held) * min(0.8, available / needed)
            continue
        units = units_of(steps.task.config)
        remedy = units.per_device if rows > 1 else units.longest
        raise UserError(
            f"{rows} x {units.length(samples / SAMPLE_RATE)} of {units.kind} needs"
            f" {needed / 2**30:.1f} GiB on a device, which has {available / 2**30:.1f}. Lower"
            f" {remedy}, or set train.remat or train.shard."
        )


def _largest_shapes(plan: Plan, layout: Layout) -> list[tuple[int, int]]:
    """Memory grows with the audio and with the square of its length: those that lead in either."""
    shapes: list[tuple[int, int]] = []
    every = zip(layout.rows, (bucket.longest for bucket in plan.buckets), strict=True)
    for rows, samples in sorted(every, key=lambda shape: -shape[0] * shape[1]):
        if all(rows * samples**2 > other * length**2 for other, length in shapes):
            shapes.append((rows, samples))
    return shapes


def _bytes(steps: Steps, plan: Plan, rows: int, samples: int) -> int:
    devices, weights, state = steps.devices, steps.abstract_weights, steps.abstract_state
    batch = with_shardings(blank_batch(steps.task, samples, rows * devices.count), devices.by_row)
    shared = {}
    if isinstance(plan, EvaluationPlan):
        shared = with_shardings(steps.shared(plan.final), devices.replicated)
        programs = [steps.evaluate.lower(weights, batch, plan.final, shared).compile()]
    else:
        gradients, where = steps.zero_gradients.eval_shape(), np.zeros(4, np.uint32)
        scale, rates = state["loss_scale"], np.zeros(2, np.float32)
        call = steps.accumulate.lower(weights, gradients, batch, scale, where).compile()
        requests = devices.place(np.zeros((len(devices.local), REQUESTS), np.float32))
        update = steps.apply.lower(weights, state, *call.out_info, requests, rates)
        programs = [call, update.compile()]
    # Added up, as an allocator may be unable to reuse one program's scratch for the other.
    scratch = sum(map(_scratch, programs))
    # The weights are there twice: the second time as the gradients that are added up.
    return scratch + _held((weights, weights, state, shared, [batch] * (CALLS_AHEAD + 2)))


def _scratch(compiled: Any) -> int:
    return int(compiled.memory_analysis().temp_size_in_bytes)


def _held(arrays: Any) -> int:
    leaves = jax.tree.leaves(arrays)
    return sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
