"""Enhancement beside SpeechBrain's, at the template's size, in fp32, with the same first weights.

python -m benchmarks.enhance SPEECH [--jobs update,enhance,command,long-file]

SPEECH is a folder of FLAC files at 16 kHz, with at least 96 s in all.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import sides

ROWS, SAMPLES = 8, 12 * 16000
# An untrained mask would otherwise lie around 0, and leave little to compare.
OPEN = {"model.first_mask": 0.7}


def clips_of(speech: Path) -> list[np.ndarray]:
    return [soundfile.read(file, dtype="float32")[0] for file in sorted(speech.rglob("*.flac"))]


def pairs_of(speech: Path) -> tuple[np.ndarray, np.ndarray]:
    clean = np.concatenate(clips_of(speech))[: ROWS * SAMPLES].reshape(ROWS, SAMPLES)
    return clean + 0.02 * np.random.default_rng(0).standard_normal(clean.shape, np.float32), clean


def make_model(folder: Path) -> None:
    from bestrq_jax.training.exporting import export_run

    sides.untrained_run(folder / "run", "enhancement", OPEN)
    export_run(folder / "run", folder / "export")


def our_update(folder: Path, speech: Path) -> sides.Job:
    from bestrq_jax.training.saved import open_saved

    saved, fixed = open_saved(folder / "run"), {"samples": np.int32(SAMPLES), "paired": np.True_}
    saved.config.train.precision = "fp32"
    rows = [fixed | {"audio": x, "clean": y} for x, y in zip(*pairs_of(speech), strict=True)]
    update = sides.our_update(saved.task, rows, SAMPLES, saved.weights)
    # So that the loss which is compared also depends on the gradients and the optimiser.
    update()
    return update


def peer_update(folder: Path, speech: Path) -> sides.Job:
    from benchmarks.peer_enhance import training

    update = training(folder / "export", *pairs_of(speech))
    update()
    return update


def our_enhance(folder: Path, speech: Path) -> sides.Job:
    import bestrq_jax

    return partial(bestrq_jax.load(folder / "run", precision="fp32").enhance, clips_of(speech))


def peer_enhance(folder: Path, speech: Path) -> sides.Job:
    from benchmarks.peer_enhance import enhancing

    return enhancing(folder / "export", clips_of(speech))


def same_audio(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    """To a thousandth, which allows for what SpeechBrain's padding does to the end of a clip."""
    a, b = np.concatenate(ours), np.concatenate(theirs)
    return a.shape == b.shape and bool(np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b))


def command(folder: Path, speech: Path) -> None:
    def same(*_: str) -> bool:
        files = (sorted((folder / side).rglob("*.wav")) for side in ("ours", "theirs"))
        return same_audio(*([soundfile.read(file)[0] for file in each] for each in files))

    options = "--out", folder / "ours", "--overwrite", "--precision=fp32"
    peer = "-m", "benchmarks.peer_enhance", folder / "export", speech, folder / "theirs"
    ours = "enhance", folder / "run", speech, *options
    sides.compare_commands("`bestrq enhance`", ours, peer, same=same)


def long_file(folder: Path, speech: Path) -> None:
    """Our peak memory, with the demo's model, which shows what the audio itself takes."""
    sides.apart(sides.untrained_run, folder / "demo", "enhancement:demo")
    minute = np.concatenate(clips_of(speech))[: 60 * 16000]
    for minutes in (20, 60):
        with soundfile.SoundFile(folder / "long.wav", "w", 16000, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        options = "--out", folder / "long", "--overwrite"
        seconds, peak, _ = sides.bestrq("enhance", folder / "demo", file.name, *options)
        print(f"| A file of {minutes} min, `demo` | {sides.OURS} | {seconds:.3g} | {peak:.2f} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, metavar="SPEECH")
    parser.add_argument("--jobs", default="update,enhance,command", help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given = Path(scratch), args.speech

        def compare(name: str, ours: sides.Job, peer: sides.Job, **options: object) -> None:
            sides.compare(name, partial(ours, *given), partial(peer, *given), **options)

        close = partial(math.isclose, rel_tol=1e-4)
        jobs = {
            "update": lambda: compare(
                "An update of 8 x 12 s", our_update, peer_update, same=close, training=True
            ),
            "enhance": lambda: compare(
                "`model.enhance`", our_enhance, peer_enhance, same=same_audio, rounds=2
            ),
            "command": lambda: command(*given),
            "long-file": lambda: long_file(*given),
        }
        if unknown := set(args.jobs.split(",")) - jobs.keys():
            parser.error(f"there is no job {unknown.pop()}; choose from {', '.join(jobs)}")
        sides.apart(make_model, Path(scratch))
        print(sides.HEADER, flush=True)
        for name in args.jobs.split(","):
            jobs[name]()


if __name__ == "__main__":
    main()
