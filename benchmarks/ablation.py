"""What each option beyond the recipe gives `bestrq.py:small` in the same time.

    python -m benchmarks.ablation LIBRISPEECH AN4 --workdir DIR [--arms recipe,plus] [--seeds 3]

LIBRISPEECH holds train-clean-5 and test-clean, which validates. AN4 holds train.csv and valid.csv.
The judges learn a quarter of AN4's transcripts, and pretraining also hears its training audio, as a
user's would hear their own.
Each run has a core to itself. The time is that of the recipe's `--steps` updates, and an arm gets
as many of its own as fit. Start-up is left out. The same command resumes.
"""

import argparse
import csv
import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from timeit import timeit
from typing import Any

import numpy as np

from benchmarks import sides
from benchmarks.updates import our_update
from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.training.config import read_config

ARMS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "codebooks": {"model.codebooks": 4, "model.codes": 1024},
    "kl": {"model.kl_weight": 1.0},
    "subsampling": {"model.subsampling": 8},
    "second-speaker": {
        "model.clean_targets": True,
        "augment.babble": True,
        "augment.babble_voices": 1,
        "augment.probability": 0.3,
    },
    "rotary": {"model.positions": "rotary"},
    "span": {"model.mask_span": 4},
    "share": {"model.mask_span": 4, "model.mask_share": 0.4},
    "muon": {"train.optimiser": "muon"},
    "plus": {},
}
JUDGES = ("probe", "ctc")
PROBE = ("--target=wrd", "--updates=1500", "--no-baselines")
FINE_TUNING = {
    "data.buckets": 2,
    "augment.speed": False,
    "train.warmup_steps": 75,
    **{f"train.{key}": 600 for key in ("steps", "decay_steps", "eval_every")},
}
_TIMED_SAMPLES = 14 * 16000


def spec_of(arm: str) -> str:
    return "bestrq:small" + ",plus" * (arm == "plus")


def costs_of(arms: list[str]) -> dict[str, float]:
    """An update's time beside the recipe's. They take turns, as the machine's speed varies."""
    prepare_process(training=True)
    from bestrq_jax.tasks.pretraining import Pretraining

    rng, updates, turns = np.random.default_rng(0), {}, []
    clips = rng.standard_normal((4, _TIMED_SAMPLES), np.float32)
    for arm in dict.fromkeys(["recipe", *arms]):
        task = Pretraining(read_config(spec_of(arm), ARMS[arm]).config, Path())
        updates[arm] = our_update(
            task, [task.example(x, rng, False) for x in clips], _TIMED_SAMPLES
        )
    for _ in range(8):
        turns.append(
            [timeit(update, timer=time.process_time, number=1) for update in updates.values()]
        )
    times = np.array(turns[1:])
    return dict(zip(updates, np.median(times / times[:, :1], axis=0).tolist(), strict=True))


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def train(spec: str, run: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the last validation."""
    flags = (f"--config.{key}={value}" for key, value in values.items())
    sides.bestrq("train", f"--config={spec}", f"--workdir={run}", *flags)
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def write_quarters(args: argparse.Namespace) -> None:
    """The first gives the few transcripts. The last, of other speakers, adds to validation."""
    with (args.an4 / "train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    for name, part in (("first", rows[: len(rows) // 4]), ("last", rows[-len(rows) // 4 :])):
        with (args.workdir / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *part])


def judge(args: argparse.Namespace, name: str, run: Path, steps: int, seed: int) -> float:
    few, valid = args.workdir / "first.csv", f"{args.an4 / 'valid.csv'},{args.workdir / 'last.csv'}"
    if name == "probe":
        data = ("--train", few, "--test", valid, "--root", args.an4)
        printed = sides.bestrq("probe", run, *data, *PROBE, "--step", steps, "--seed", seed).result
        return json.loads(printed)["pretrained"]
    values = FINE_TUNING | {
        "init_from": run,
        "seed": seed,
        "data.root": args.an4,
        "data.train": few,
        "data.valid": valid,
    }
    return train("ctc:small", Path(f"{run}-{steps}-ctc"), values)["wer"]


def trial(args: argparse.Namespace, arm: str, steps: int, seed: int) -> list[float]:
    """A longer trial of an arm goes on from the shorter one, as the schedule has no end."""
    run = args.workdir / f"{arm}-{seed}"
    values = ARMS[arm] | {
        "seed": seed,
        "data.train": f"{args.speech / 'train-clean-5'},{args.an4 / 'train.csv'}",
        "data.valid": args.speech / "test-clean",
        "data.buckets": args.buckets,
        "train.steps": steps,
        "train.eval_every": steps,
    }
    kept(Path(f"{run}-{steps}.json"), partial(train, spec_of(arm), run, values))
    return [
        kept(Path(f"{run}-{steps}-{name}.json"), partial(judge, args, name, run, steps, seed))
        for name in args.judges
    ]


def spread(values: list[float]) -> str:
    ends = f" ({min(values):.3f}-{max(values):.3f})" * (len(values) > 1)
    return f"{statistics.mean(values):.3f}{ends}"


def main() -> None:
    def listed(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("speech", type=Path, metavar="LIBRISPEECH")
    parser.add_argument("an4", type=Path, metavar="AN4")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--arms", type=listed, default=list(ARMS), help=", ".join(ARMS))
    parser.add_argument("--judges", type=listed, default=list(JUDGES), help=", ".join(JUDGES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=800, help="the recipe's; default: small's")
    parser.add_argument("--buckets", type=int, default=4)
    parser.add_argument("--plus-shares", type=listed, default=["0.5", "1"], help="of the time")
    args = parser.parse_args()
    if unknown := (set(args.arms) - set(ARMS)) | (set(args.judges) - set(JUDGES)):
        parser.error(f"there is no {unknown.pop()}")
    args.workdir.mkdir(parents=True, exist_ok=True)
    write_quarters(args)

    def stages(arm: str) -> dict[float, int]:
        shares = sorted(map(float, args.plus_shares)) if arm == "plus" else [1]
        return {share: round(share * args.steps / costs[arm]) for share in shares}

    def trials(arm: str, seed: int) -> list[list[float]]:
        return [trial(args, arm, steps, seed) for steps in stages(arm).values()]

    cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    # A thread's processes inherit its core.
    with ThreadPoolExecutor(
        cores.qsize(), "", lambda: os.sched_setaffinity(0, [cores.get()])
    ) as on:
        timed = args.workdir / f"{'+'.join(args.arms)}.json"
        costs = on.submit(kept, timed, partial(sides.apart, costs_of, args.arms)).result()
        found = {
            (arm, seed): on.submit(trials, arm, seed)
            for seed in range(args.seeds)
            for arm in args.arms
        }
    titles = [{"probe": "Probe CER", "ctc": "Few-transcript WER"}[name] for name in args.judges]
    print(f"| Arm | Share of the time | Updates | {' | '.join(titles)} |")
    print("|---" * (3 + len(titles)) + "|")
    for arm in args.arms:
        by_seed = np.array([found[arm, seed].result() for seed in range(args.seeds)])
        for (share, steps), errors in zip(
            stages(arm).items(), np.moveaxis(by_seed, 0, -1), strict=True
        ):
            print(f"| {arm} | {share:g} | {steps:,} | {' | '.join(map(spread, errors.tolist()))} |")


if __name__ == "__main__":
    main()
