"""Inputs whose durations and contents are drawn from a seed."""

import csv
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.models import SPEAKERS

RATE = 16000
SHORTEST, LONGEST = 2.0, 16.0


@cache
def _speech(folder: Path | None) -> np.ndarray:
    """Up to 100 clips, end to end; by default those of the built-in sample."""
    from bestrq_jax.data.sources import load_corpus

    corpus = load_corpus(str(folder or resources.files("bestrq_jax.data") / "sample" / "speech"))
    return np.concatenate([corpus[row].read() for row in range(min(100, len(corpus)))])


def stretch(rng: np.random.Generator, seconds: float, speech: Path | None) -> np.ndarray:
    whole = _speech(speech)
    return whole.take(rng.integers(len(whole)) + np.arange(round(RATE * seconds)), mode="wrap")


def noisy(rng: np.random.Generator, audio: np.ndarray) -> np.ndarray:
    return 0.9 * audio + 0.01 * rng.standard_normal(audio.shape, np.float32)


def tokens_in(seconds: float, symbols: Sequence[str]) -> int:
    """Speech has about 4 pieces or 12 characters a second."""
    return round(seconds * (4 if len(symbols) > 100 else 12))


def write_corpus(
    folder: Path,
    rng: np.random.Generator,
    seconds: float,
    speech: Path | None,
    symbols: Sequence[str] = "A",
    *,
    paired: bool = False,
) -> tuple[Path, str]:
    """FLAC files in `folder`. Gives the manifest, which lies beside it, and a description."""
    folder.mkdir(parents=True)
    rows, total = [], 0.0
    while total < seconds:
        audio, name = stretch(rng, rng.uniform(SHORTEST, LONGEST), speech), f"{len(rows):06}"
        row = {"ID": name, "duration": len(audio) / RATE, "wav": folder / f"{name}.flac"}
        row["spk_id"] = SPEAKERS[len(rows) % len(SPEAKERS)]
        row["wrd"] = "".join(rng.choice(list(symbols), tokens_in(row["duration"], symbols)))
        if paired:
            row["clean_wav"] = folder / f"{name}.clean.flac"
            soundfile.write(row["clean_wav"], audio, RATE)
        soundfile.write(row["wav"], noisy(rng, audio), RATE)
        rows.append(row)
        total += row["duration"]
    with (manifest := folder.with_suffix(".csv")).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return manifest, f"{len(rows):,} file{'s' * (len(rows) > 1)}, {total:,.0f} s"
