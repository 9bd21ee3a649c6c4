"""A language of tones that a tiny recogniser learns in seconds."""

import numpy as np
import soundfile

from tests.support import TINY, train_tiny

PITCHES = {"A": 400, "B": 1100, "C": 2500, " ": 5000}
LETTER_SECONDS = 0.2

TINY_CTC = {
    **{key: value for key, value in TINY.items() if key != "model.codes"},
    "model.head_layers": 2,
    "model.head_width": 24,
    "augment.speed": False,
    "augment.drop_freq": False,
    "augment.drop_chunk": False,
    "train.epochs": 1000,
    "model.blank_share": 0.7,
    "model.dropout": 0.0,
    "model.head_dropout": 0.0,
    "train.steps": 400,
    "train.seconds_per_update": 6,
    "train.learning_rate": 0.005,
    "train.encoder_learning_rate": 0.003,
    "train.log_every": 50,
    "train.eval_every": 100,
    "decode.beam": 1,
}


def sing(text, rng):
    time = np.arange(round(16000 * LETTER_SECONDS)) / 16000
    tones = [0.3 * np.sin(2 * np.pi * PITCHES[c] * time) * (time < 0.13) for c in text]
    audio = np.concatenate([np.zeros(1600), *tones, np.zeros(rng.integers(800, 2400))])
    return (audio + rng.normal(0, 0.003, len(audio))).astype(np.float32)


def write_corpus(folder, name, count, seed):
    """Every split has one padded length, and so shares its compilations."""
    rng, lines = np.random.default_rng(seed), ["ID,wav,wrd,a_count"]
    for index in range(count):
        sizes = [2, 2] if index == 0 else rng.integers(1, 3, 2)
        text = " ".join("".join(rng.choice(list("ABC"), size, replace=False)) for size in sizes)
        audio = sing(text, rng)
        audio = np.resize(np.pad(audio, (0, 2400)), 20000) if index == 0 else audio
        soundfile.write(folder / f"{name}{index}.flac", audio, 16000)
        lines.append(f"{name}{index},{name}{index}.flac,{text},{text.count('A')}")
    (folder / f"{name}.csv").write_text("\n".join(lines) + "\n")


def rows_of(manifest):
    """Each row's path and transcript."""
    rows = [line.split(",") for line in manifest.read_text().splitlines()[1:]]
    return [manifest.parent / row[1] for row in rows], [row[2] for row in rows]


def train_ctc(workdir, tones, overrides=(), presets="", train="train.csv"):
    values = {"data.valid": tones / "valid.csv", **dict(overrides)}
    return train_tiny(workdir, tones / train, values, presets, TINY_CTC, "ctc")
