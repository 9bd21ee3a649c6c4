"""Times large manifests and the loader, which have no peer. Each runs in its own process.

    python benchmarks/data.py manifest --speech FOLDER [--rows 1200000 12000000]
    python benchmarks/data.py loader --speech FOLDER

FOLDER holds 16 kHz FLAC speech, such as a part of LibriSpeech. The
scratch files take up to 3 GB, and are in the page cache when they are read. Memory is
allocated as the training command sets it up.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bestrq_jax.cli.runtime import keep_freed_memory

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from bestrq_jax.data.corpus import Corpus

STARTED = time.perf_counter()
Figures = dict[str, float]


def in_new_process(function: Callable[..., Figures], *arguments: object) -> Figures:
    command = [sys.executable, __file__, "--call", function.__name__, *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    return json.loads(output.splitlines()[-1])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


class Waveforms:
    """The least that a task does with a row."""

    def blank(self, samples: int) -> dict[str, Any]:
        import numpy as np

        return {"audio": np.zeros(samples, np.float32)}

    def load(self, utterance: Any, rng: Any, training: bool) -> dict[str, Any]:
        return {"audio": utterance.read()}


def calls(corpus: "Corpus", position: int) -> "AbstractContextManager[Any]":
    """The recipe's updates of 6,400 s, in calls of 400 s on one device."""
    from bestrq_jax.data.loader import Layout, Loader, rows_per_device
    from bestrq_jax.data.plan import TrainingPlan

    plan = TrainingPlan(
        corpus.samples, seconds_per_update=6400, epochs=3000, seed=0, most_buckets=12
    )
    layout = Layout([rows_per_device(bucket, 400, 1) for bucket in plan.buckets], 1, [0])
    return Loader(corpus, plan, Waveforms(), layout).calls(position)


def first_batch(corpus: "Corpus", position: int) -> Figures:
    figures = {"list_seconds": time.perf_counter() - STARTED, "list_mb": peak_megabytes()}
    with calls(corpus, position) as batches:
        next(batches)
        return figures | {"seconds": time.perf_counter() - STARTED, "mb": peak_megabytes()}


def first_start(manifest: str, saved: str) -> Figures:
    keep_freed_memory()
    from bestrq_jax.data.corpus import Corpus
    from bestrq_jax.data.selection import fit_durations, hold_out
    from bestrq_jax.data.sources import load_corpus

    corpus, _ = fit_durations(load_corpus(manifest), min_seconds=2, max_seconds=60, split_long=True)
    corpus, valid = hold_out(corpus)
    corpus.save(saved)
    valid.save(f"{saved}.valid")
    corpus = Corpus.open(saved, manifest)
    return first_batch(corpus, 0)


def restart(manifest: str, saved: str) -> Figures:
    keep_freed_memory()
    from bestrq_jax.data.corpus import Corpus

    return first_batch(Corpus.open(saved, manifest), 250_000)


def manifest(args: argparse.Namespace, scratch: Path) -> None:
    from bestrq_jax.data.sources import load_corpus

    # The rows repeat real files, under paths as long as Libri-Light's.
    link = scratch / "libri-light/large_vad/recordings"
    link.parent.mkdir(parents=True)
    link.symlink_to(args.speech.resolve())
    cells = [
        f"{row.samples / 16000},{link / row.path.relative_to(link.resolve())}\n"
        for row in load_corpus(str(link))
    ]
    path, saved = scratch / "train.csv", scratch / "train.arrow"
    for rows in args.rows:
        with path.open("w") as file:
            file.write("ID,duration,wav\n")
            file.writelines(f"chapter_{n:09}_0000,{cells[n % len(cells)]}" for n in range(rows))
        os.sync()
        for phase in (first_start, restart):
            figures = {k: round(v, 1) for k, v in in_new_process(phase, path, saved).items()}
            size = path.stat().st_size / 1e6
            print(f"{rows:,} rows ({size:,.0f} MB), {phase.__name__}: {figures}", flush=True)


def deliver(folder: str, cores: str) -> Figures:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    keep_freed_memory()
    from bestrq_jax.data.loader import TALLY
    from bestrq_jax.data.sources import load_corpus

    corpus = load_corpus(folder)
    began = time.perf_counter()
    for row in corpus:
        row.read()
    reading = corpus.seconds / (time.perf_counter() - began)
    with calls(corpus, 0) as batches:
        next(batches)
        began, audio = time.perf_counter(), 0.0
        while (elapsed := time.perf_counter() - began) < 6:
            audio += float(next(batches).batch[TALLY][:, 0].sum())
    return {"reading, one thread": reading, "loader, a core": audio / elapsed / int(cores)}


def loader(args: argparse.Namespace, scratch: Path) -> None:
    for cores in sorted({1, min(len(os.sched_getaffinity(0)), 4)}):
        rates = {k: round(v) for k, v in in_new_process(deliver, args.speech, cores).items()}
        print(f"audio seconds a second, {cores} core(s): {rates}", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
        return
    parts = {part.__name__: part for part in (manifest, loader)}
    parser = argparse.ArgumentParser(description="Times the data layer.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_200_000, 12_000_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[args.part](args, Path(scratch))


if __name__ == "__main__":
    main()
