"""The commands that run no model: `prepare`, `cut` and `export`."""

import csv
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile

from benchmarks import inputs, sides
from benchmarks.bench import Bench

_FILES = {"small": (50, 200), "large": (90_000, 110_000)}
_RECORDING_SECONDS = {"small": (60, 120), "large": (3000, 4000)}
_SPECS = {"small": "bestrq:small", "large": "bestrq"}


def _time(
    bench: Bench,
    ours: list[object],
    peer: Callable[[Path, Path], list[object]],
    read: Callable[[Path], Any],
    suffix: str = "",
) -> sides.Measured:
    """`peer` is given our last output and a place for its own. `read` takes either."""
    outs: dict[str, Path] = {}

    def new(side: str) -> Path:
        outs[side] = bench.new_folder().with_suffix(suffix)
        return outs[side]

    measured = sides.time_commands(
        lambda: [*ours, "--out", new("ours")],
        lambda: ["-m", "benchmarks.peer_files", *peer(outs["ours"], new("theirs"))],
        rounds=bench.rounds,
    )
    return measured._replace(**{side: read(path) for side, path in outs.items()})


def scan(bench: Bench) -> None:
    def seconds(manifest: Path) -> float:
        with manifest.open() as file:
            return sum(float(row["duration"]) for row in csv.DictReader(file))

    for size in bench.sizes:
        rng, folder, clips = bench.rng("scan", size), bench.new_folder(), []
        for _ in range(100):
            audio = inputs.stretch(rng, rng.uniform(0.2, 0.8), bench.speech)
            soundfile.write(clip := io.BytesIO(), audio, inputs.RATE, format="FLAC")
            clips.append(clip.getvalue())
        for number in range(count := rng.integers(*_FILES[size])):
            path = folder / f"{number // 1000}/{number // 100}/{number:07}.flac"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(clips[number % len(clips)])
        peer = lambda _, out, folder=folder: ["scan", folder, out]  # noqa: E731
        measured = _time(bench, ["prepare", folder], peer, seconds, ".csv")
        bench.row(
            "scan, command",
            f"{count:,} files",
            measured,
            lambda a, b: math.isclose(a, b, rel_tol=1e-4),
        )


def cut(bench: Bench) -> None:
    def lengths(out: Path) -> list[int]:
        return [soundfile.info(path).frames for path in sorted(out.rglob("*.flac"))]

    for size in bench.sizes:
        rng, path = bench.rng("cut", size), bench.new_folder().with_suffix(".flac")
        seconds = rng.uniform(*_RECORDING_SECONDS[size])
        soundfile.write(path, inputs.stretch(rng, seconds, bench.speech), inputs.RATE)
        peer = lambda ours, out, path=path: ["cut", path, out, *lengths(ours)]  # noqa: E731
        measured = _time(bench, ["cut", path], peer, lengths)
        bench.row("cut, command", f"{seconds:,.0f} s", measured, lambda a, b: a == b != [])


def export(bench: Bench) -> None:
    for size in bench.sizes:
        folder = bench.model(_SPECS[size])
        peer = lambda _, out, folder=folder: ["export", folder, out]  # noqa: E731
        measured = _time(bench, ["export", folder / "run", "--format=torch"], peer, Path)
        bench.row(
            "export, command", _SPECS[size], measured, lambda *outs: sides.apart(_same, *outs)
        )


def _same(ours: Path, theirs: Path) -> bool:
    import torch

    a, b = (torch.load(out / "model.ckpt", "cpu") for out in (ours, theirs))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


JOBS = {job.__name__: job for job in (scan, cut, export)}
