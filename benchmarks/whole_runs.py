"""Training commands from launch to exit, and from launch to the first update.

Both sides start from the same weights, take a constant rate, and validate and save each epoch.
Ours also decodes and scores in validation, where the peer only takes the loss.
"""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import inputs, models, sides
from benchmarks.bench import Bench
from bestrq_jax.training.config import read_config

_SPECS = {
    "pretraining": "bestrq:small",
    "ctc": "ctc:small",
    "speaker": "speaker_id:small",
    "enhancement": "enhancement:small",
    "lm": "lm:small",
    "asr": "asr:small",
}
_SECONDS = {"small": 600, "large": 3600}
_VALID_SHARE = 0.1
_RATE = 1e-4
_FIRST_UPDATE_SECONDS = 20

Words = Callable[[], list[object]]


def _commands(
    bench: Bench, spec: str, size: str, seconds: float | None = None
) -> tuple[Words, Words, list[Path], str]:
    """Each side's command, the list to which ours adds its runs, and a description."""
    folder, rng, runs = bench.model(spec), bench.rng("run", spec, size), []
    (train, given), (valid, _) = (
        inputs.write_corpus(
            bench.new_folder(),
            rng,
            share * _SECONDS[size],
            bench.speech,
            models.symbols(spec),
            paired=spec.startswith("enhancement"),
        )
        for share in (1, _VALID_SHARE)
    )
    seconds = seconds or read_config(spec).config.train.seconds_per_update
    values = models.settings(spec) | {
        "init_from": folder / "run",
        "data.train": train,
        "data.valid": valid,
        "train.epochs": bench.epochs,
        "train.steps": 10**9,
        "train.seconds_per_update": seconds,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "train.learning_rate": _RATE,
        "train.encoder_learning_rate": None,
        "train.eval_every": None,
    }
    # A command line cannot unset a preset's value, so the settings go into a config of their own.
    config = bench.new_folder().with_suffix(".py")
    plain = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    config.write_text(
        "from bestrq_jax.training.config import read_config\n"
        f"def get_config(): return read_config({spec!r}, {plain!r}).config\n"
    )

    def ours() -> list[object]:
        runs.append(bench.new_folder())
        return ["train", "--config", config, "--workdir", runs[-1]]

    def peer() -> list[object]:
        sizes = bench.epochs, _RATE, seconds or 0
        return ["-m", "benchmarks.peer_run", folder, train, valid, bench.new_folder(), *sizes]

    return ours, peer, runs, f"{bench.epochs} x {given}" if bench.epochs > 1 else given


def whole_run(name: str, bench: Bench) -> None:
    for size in bench.sizes:
        ours, peer, runs, given = _commands(bench, _SPECS[name], size)
        measured = sides.time_commands(ours, peer, rounds=max(1, bench.rounds - 1))
        last = json.loads((runs[-1] / "metrics.jsonl").read_text().splitlines()[-1])
        losses = {"ours": last["loss"], "theirs": float(measured.theirs.split()[-1])}
        # The sides draw their own batches, masks and dropout, and only the peer's padding counts.
        same = partial(math.isclose, rel_tol=0.15)
        bench.row(f"run/{name}", given, measured._replace(**losses), same)


def first_update(bench: Bench) -> None:
    def same(*lines: str) -> bool:
        losses = (float(re.search(r"loss ([\d.]+)", line)[1]) for line in lines)
        return math.isclose(*losses, rel_tol=0.02)

    ours, peer, _, given = _commands(bench, "bestrq", "small", _FIRST_UPDATE_SECONDS)
    measured = sides.time_commands(ours, peer, rounds=bench.rounds, until="step 1 train")
    bench.row("start-up", f"{given}; an update of {_FIRST_UPDATE_SECONDS} s", measured, same)


JOBS = {f"run/{name}": partial(whole_run, name) for name in _SPECS} | {"start-up": first_update}
