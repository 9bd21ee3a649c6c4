"""One update of each task, from waveform to new weights, on rows of one drawn length."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import inputs, models, sides
from benchmarks.bench import Bench

Arrays = Mapping[str, np.ndarray]

RATE = 1e-4
_TOTAL_SECONDS = {"small": (40, 55), "large": (80, 100)}
_ROW_SECONDS = {"small": (2, 4), "large": (8, 14)}
_CHUNKS = (16, 8)


class Update(NamedTuple):
    spec: str
    rows: int | None
    """The reference's. Pretraining has a total of seconds instead."""
    tolerance: float
    """On the first loss. It is wide where each side draws its own masks and dropout."""
    precision: str = "fp32"


UPDATES = {
    "pretraining": Update("bestrq", None, 0.02),
    "pretraining-bf16": Update("bestrq", None, 0.02, "bf16"),
    "pretraining-small": Update("bestrq:small", None, 0.02),
    "ctc": Update("ctc", 6, 0.1),
    "speaker": Update("speaker_id", 16, 2e-3),
    "enhancement": Update("enhancement", 8, 1e-4),
    "lm": Update("lm", 80, 1e-4),
    "asr": Update("asr", 8, 0.03),
    "asr-small": Update("asr:small", 8, 0.03),
}


def draw_batch(
    rng: np.random.Generator, spec: str, rows: int, seconds: float, speech: Path | None
) -> Arrays:
    clean = np.stack([inputs.stretch(rng, seconds, speech) for _ in range(rows)])
    symbols = models.symbols(spec)
    return {
        "audio": inputs.noisy(rng, clean),
        "clean": clean,
        "tokens": rng.integers(1, len(symbols), (rows, inputs.tokens_in(seconds, symbols))),
        "label": np.arange(rows) % len(models.SPEAKERS),
    }


def loaded_rows(task: Any, batch: Arrays) -> tuple[list[Arrays], int]:
    """The batch as the task's `load` would give it, and the room that its rows need."""
    from bestrq_jax.data.text import SAMPLES_A_TOKEN

    (count, samples), length = batch["audio"].shape, batch["tokens"].shape[1]
    task.most_tokens = [(0, length)]
    rows = [{key: value[row] for key, value in batch.items()} for row in range(count)]
    if "audio" not in (wanted := task.blank(samples)):
        sentences = [np.r_[0, row["tokens"], 0] for row in rows]
        rows = [{"tokens": each, "length": np.array(length + 1)} for each in sentences]
        return rows, (length + 1) * SAMPLES_A_TOKEN
    for index, row in enumerate(rows):
        example = task.example if "positions" in wanted else task.augmenter.example
        row |= {"length": np.array(length), "paired": np.array(True)}
        row |= example(row["audio"], np.random.default_rng(index), True)
        if "positions" in wanted:
            row["chunk_size"], row["left_chunks"] = np.array(_CHUNKS)
    return [{key: row[key] for key in wanted if key in row} for row in rows], samples


def our_update(
    task: Any, rows: Sequence[Arrays], samples: int, weights: Any = None, repeats: int = 1
) -> Callable[[], float]:
    """Updates on loaded `rows`, cut into calls as training would. It returns the first loss."""
    import jax

    from bestrq_jax.data.loader import stack_rows
    from bestrq_jax.data.plan import EvaluationPlan
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.memory import first_try_seconds, layout_of
    from bestrq_jax.training.steps import REQUESTS, Steps

    steps = Steps(task, task.config, devices := Devices())
    plan = EvaluationPlan(np.full(len(rows), samples), 1)
    seconds = task.config.train.seconds_per_device or first_try_seconds(task)
    each = layout_of(plan, seconds, devices).rows[0] * devices.count
    batch = stack_rows(task, rows, samples, len(rows) + -len(rows) % each)
    weights = steps.initial_weights(np.uint32(0)) if weights is None else steps.put(weights)
    state, gradients = steps.initial_state(), steps.zero_gradients()
    rates = np.full(2, RATE, np.float32)

    def update() -> Any:
        nonlocal weights, state, gradients
        sums = []
        for start in range(0, len(rows), each):
            call = devices.place({key: x[start : start + each] for key, x in batch.items()})
            where = np.array([0, 1, start, 0], np.uint32)
            gradients, more = steps.accumulate(weights, gradients, call, state["loss_scale"], where)
            sums.append(more)
        total = jax.tree.map(lambda first, *rest: sum(rest, first), *sums)
        requests = devices.place(np.zeros((devices.count, REQUESTS), np.float32))
        weights, state, outcome = steps.apply(weights, state, gradients, total, requests, rates)
        return outcome.sums.metrics["loss"]

    def updates() -> float:
        losses = jax.block_until_ready([update() for _ in range(repeats)])
        return float(losses[0].total / losses[0].weight)

    return updates


def ours(folder: Path, batch: Arrays, repeats: int = 1, **train: Any) -> sides.Job:
    """`train` changes that section of the run's config."""
    from bestrq_jax.tasks.speaker_options import keep_updates_whole
    from bestrq_jax.training.saved import open_saved

    saved = open_saved(folder / "run")
    saved.config.train.update(train)
    if "tdnn_channels" in saved.config.model:
        keep_updates_whole(saved.config.train, batch["audio"].shape[1] / inputs.RATE)
    return our_update(saved.task, *loaded_rows(saved.task, batch), saved.weights, repeats)


def theirs(
    folder: Path, batch: Arrays, repeats: int = 1, *, precision: str, compiled: bool = False
) -> sides.Job:
    import torch

    from benchmarks import peer_tasks

    (modules, loss_of), device = peer_tasks.learner(folder), peer_tasks.DEVICE
    parameters = list(modules.train().parameters())
    optimiser = peer_tasks.optimiser_of(folder, parameters, RATE)
    if compiled:
        for part in modules.model:
            part.compile()
    ones = torch.ones(len(batch["audio"]), device=device)
    given = {key: torch.from_numpy(value).to(device) for key, value in batch.items()}
    given |= {"lengths": ones, "token_lengths": ones, "chunks": _CHUNKS}

    def update() -> Any:
        audio = torch.from_numpy(batch["audio"]).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(given | {"audio": audio})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return lambda: torch.stack([update() for _ in range(repeats)])[0].item()


def run(name: str, bench: Bench) -> None:
    spec, rows, tolerance, precision = UPDATES[name]
    for size in bench.sizes:
        rng = bench.rng("update", spec, size)
        count, seconds = rows, rng.uniform(*_ROW_SECONDS[size])
        if count is None:
            total = rng.uniform(*_TOTAL_SECONDS[size])
            count = round(total / rng.uniform(4, inputs.LONGEST))
            seconds = total / count
        folder, batch = bench.model(spec), draw_batch(rng, spec, count, seconds, bench.speech)
        setups = (partial(side, folder, batch, precision=precision) for side in (ours, theirs))
        length = f"{batch['tokens'].shape[1]} tokens" if name == "lm" else f"{seconds:.1f} s"
        measured = bench.time_jobs(*setups, training=True)
        same = partial(math.isclose, rel_tol=tolerance)
        bench.row(f"update/{name}", f"{count} x {length}", measured, same, precision)


JOBS = {f"update/{name}": partial(run, name) for name in UPDATES}
