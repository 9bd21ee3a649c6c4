"""What each task has to show of its model at work."""

import io
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import librosa
import numpy as np
import soundfile
from flax import nnx
from matplotlib.colors import ListedColormap

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.decoding.errors import word_columns
from bestrq_jax.report import pictures
from bestrq_jax.report.markup import embedded, number, table, tag
from bestrq_jax.report.samples import Sample
from bestrq_jax.tasks.asr import ASR
from bestrq_jax.tasks.ctc import CTC
from bestrq_jax.tasks.enhancement import Enhancement
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.tasks.protocol import Batch, Task
from bestrq_jax.tasks.speaker import SpeakerID
from bestrq_jax.tasks.supervised import Supervised

_SHOWN_SECONDS, _SHOWN_ROWS, _SHOWN_CLASSES = 8, 20, 30
_OPEN, _WRONG, _RIGHT = "#eeeeee", "#d55e00", "#0072b2"


class View(NamedTuple):
    utterances: int
    show: Callable[[Sample], list[Element]]


def _pretraining(sample: Sample) -> list[Element]:
    task = sample.saved.task
    assert isinstance(task, Pretraining)

    def compute(model: nnx.Module, batch: Batch) -> tuple:
        _, features, codes = task.forward(model, batch, None)  # type: ignore[arg-type]
        first = (each[0].reshape(len(features), -1) for each in codes)
        return features, batch["masked"], batch["positions"], *first

    rows: list[tuple[Any, ...]] = [
        (utterance, features, *(each[:masked] for each in slots))
        for utterance, (features, masked, *slots) in sample.outputs(compute)
    ]
    usage, axes = pictures.chart("codes, from the commonest", "share of masked frames")
    for name, column in (("targets", 3), ("predictions", 4)):
        _, counts = np.unique(np.concatenate([row[column] for row in rows]), return_counts=True)
        shares = np.sort(counts)[::-1] / counts.sum()
        axes.loglog(
            1 + np.arange(len(shares)),
            shares,
            ".-",
            markersize=3,
            label=f"{name}: {len(shares):,} in use",
        )
    axes.legend(frameon=False)

    utterance, features, positions, targets, predictions = max(rows, key=lambda row: row[0].samples)
    stack, stride = task.filterbank.subsampling, task.filterbank.stride
    frames = min(utterance.samples, _SHOWN_SECONDS * SAMPLE_RATE) // stride + 1
    verdicts, seconds = np.zeros(len(features) // stack), frames * stride / SAMPLE_RATE
    verdicts[positions] = 1 + (targets == predictions)
    verdicts, features = verdicts[:frames], features[: frames * stack]
    whole, heard, strip = (drawn := pictures.figure(8.4, 3.6)).subplots(
        3, sharex=True, height_ratios=[4, 4, 1]
    )
    scale = {"vmin": features.min(), "vmax": features.max()}
    pictures.spectrogram(whole, features, seconds, **scale)
    hidden = np.where(verdicts.repeat(stack)[:, None] > 0, np.nan, features)
    pictures.spectrogram(heard, hidden, seconds, **scale)
    colours = ListedColormap([_OPEN, _WRONG, _RIGHT])
    strip.imshow(
        [verdicts],
        colours,
        vmin=0,
        vmax=2,
        aspect="auto",
        extent=(0, seconds, 0, 1),
        interpolation="nearest",
    )
    whole.set(ylabel="features")
    heard.set(ylabel="masked")
    strip.set(xlabel="seconds", yticks=[], ylabel="code")
    book = " in the first codebook" * (task.options.codebooks > 1)
    return [
        pictures.picture(usage, f"Code usage{book}, of {task.options.codes:,}"),
        pictures.picture(drawn, f"{utterance.id}: blue codes were predicted, orange ones missed"),
    ]


def _confusions(sample: Sample) -> list[Element]:
    pairs = Counter((r["label"], next(iter(r["likeliest"]))) for r in sample.records())
    wrong: Counter[str] = Counter()
    for (label, guess), count in pairs.items():
        wrong.update(dict.fromkeys((label, guess), count * (label != guess)))
    shown = {name for name, _ in wrong.most_common(_SHOWN_CLASSES)}
    labels, guesses = (sorted({pair[side] for pair in pairs} & shown) for side in range(2))
    guesses = sorted({*guesses, *(set(labels) & set(sample.saved.task.classes))})  # type: ignore[attr-defined]
    most = max(pairs.values())

    def cell(label: str, guess: str) -> Element:
        count, colour = pairs[label, guess], _RIGHT if label == guess else _WRONG
        shade = f"background:{colour}{round(40 + 120 * count / most):02x}"
        return tag("b", str(count), style=shade) if count else tag("b")

    rows = ([label, *(cell(label, guess) for guess in guesses)] for label in labels)
    matrix = table(["", *(tag("span", guess) for guess in guesses)], rows)
    cut = f" These are the {_SHOWN_CLASSES} most confused of {len(wrong):,}." * (
        len(wrong) > len(shown)
    )
    about = tag("p", f"Rows are true classes, and columns the model's answers.{cut}")
    return [tag("div", about, matrix, class_="confusions")]


def _errors(sample: Sample) -> list[Element]:
    rows = [(r["id"], word_columns(r["reference"], r["hypothesis"])) for r in sample.records()]
    counted = [(sum(mark != "" for *_, mark in words), name, words) for name, words in rows]
    faulty = sorted((row for row in counted if row[0]), key=lambda row: -row[0])

    def aligned(words: list[tuple[str, str, str]]) -> Element:
        pairs = (tag("span", said, tag("br"), heard, class_=mark) for said, heard, mark in words)
        return tag("div", *pairs, class_="aligned")

    about = f"{len(faulty)} of {len(rows)} have errors."
    if not faulty:
        return [tag("p", about)]
    about += " The worst come first, with the reference above the model's words."
    lines = ([name, str(count), aligned(words)] for count, name, words in faulty[:_SHOWN_ROWS])
    return [tag("div", tag("p", about), table(["Utterance", "Errors", "Words"], lines))]


def _sounds(sample: Sample) -> list[Element]:
    parts = []
    for utterance, prediction in sample.predictions():
        scores = sample.saved.task.decode(utterance, prediction, False)
        length = min(utterance.samples, _SHOWN_SECONDS * SAMPLE_RATE)
        clean, noisy, enhanced = (audio[:length] for audio in prediction)
        # One gain for all three, so that their levels compare and none clips.
        gain = 0.9 / max(1e-4, *(np.abs(audio).max() for audio in (clean, noisy, enhanced)))
        versions = {"Before": noisy, "After": enhanced, "Clean": clean}
        changes = (
            f"{title} {number(scores[f'{name}_noisy'])} to {number(scores[name])}"
            for name, title in (("si_sdr", "SI-SDR"), ("stoi", "STOI"))
            if scores[name] is not None
        )
        players = (_player(name, gain * audio) for name, audio in versions.items())
        heading = tag("p", tag("b", utterance.id), " ", ", ".join(changes))
        parts.append(tag("div", heading, tag("div", *players, class_="row")))
    return parts


def _player(name: str, audio: np.ndarray) -> Element:
    power = librosa.feature.melspectrogram(
        y=np.pad(audio, 256), sr=SAMPLE_RATE, n_fft=512, hop_length=160, n_mels=80
    )
    axes = (drawn := pictures.figure(4.2, 1.7)).add_subplot()
    decibels = librosa.power_to_db(power, top_db=None).T
    pictures.spectrogram(axes, decibels, len(audio) / SAMPLE_RATE, vmin=-60, vmax=20)
    soundfile.write(content := io.BytesIO(), audio, SAMPLE_RATE, format="WAV")
    player = pictures.picture(drawn, name)
    player.append(tag("audio", controls="", src=embedded("audio/wav", content.getvalue())))
    return player


def _answers(sample: Sample) -> list[Element]:
    keys = ("id", "label", "answer")
    rows = ([str(record.get(key, "")) for key in keys] for record in sample.records())
    return [table(["Utterance", "Label", "Answer"], rows)]


_VIEWS: dict[Any, View] = {
    Pretraining: View(100, _pretraining),
    SpeakerID: View(500, _confusions),
    (CTC, ASR): View(100, _errors),
    Enhancement: View(3, _sounds),
    Supervised: View(_SHOWN_ROWS, _answers),
}


def view_of(task: type[Task]) -> View | None:
    return next((view for kinds, view in _VIEWS.items() if issubclass(task, kinds)), None)
