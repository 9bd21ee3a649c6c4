"""What the runs' own files say, side by side: results, curves and differing settings."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import EngFormatter, MaxNLocator

from bestrq_jax.errors import UserError
from bestrq_jax.report import pictures
from bestrq_jax.report.markup import number, table, tag
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.config import flatten
from bestrq_jax.training.metrics_log import read_metrics
from bestrq_jax.training.run import Run

COLOURS = [to_hex(colormaps["tab10"](index)) for index in range(10)]

_SPEEDS = ("audio_seconds_per_second", "tokens_per_second")
_COUNTS = {
    *("step", "split", "epoch", "audio_seconds", "utterances", "sentences", "tokens", "words"),
    *("substitutions", "deletions", "insertions", "threshold"),
}
_MOST_POINTS = 1000


class Logged(NamedTuple):
    run: Run
    name: str
    colour: str
    settings: dict[str, Any]
    lines: list[dict[str, Any]]

    @classmethod
    def of(cls, run: Run, name: str, colour: str) -> "Logged":
        return cls(run, name, colour, flatten(run.config()), read_metrics(run))

    def label(self) -> Element:
        return tag("span", tag("i", style=f"background:{self.colour}"), self.name, class_="run")

    def series(self, split: str, metric: str) -> tuple[list[int], list[float]]:
        lines = [line for line in self.lines if line["split"] == split and metric in line]
        values = [np.nan if line[metric] is None else line[metric] for line in lines]
        return [line["step"] for line in lines], values


def results(runs: Sequence[Logged]) -> Element:
    return _by_key([_results_of(each) for each in runs], runs)


def _results_of(logged: Logged) -> dict[str, str]:
    meta, checkpoints = logged.run.meta(), Checkpoints(logged.run.checkpoints)
    found = {
        "config": ":".join(filter(None, [meta["config"], ",".join(meta["presets"])])),
        "last step": number(max((line["step"] for line in logged.lines), default=None)),
    }
    for metric in _SPEEDS:
        if speeds := logged.series("train", metric)[1]:
            found[f"median {metric}"] = number(statistics.median(speeds))
    try:
        best = checkpoints.choose()
    except UserError:
        return found
    found["best step"] = number(best)
    for scores in logged.lines:
        if not ((split := scores["split"]) == "test" or (split, scores["step"]) == ("valid", best)):
            continue
        shown = (name for name, value in scores.items() if name not in _COUNTS and value != 0)
        always = (name for name in ("wer", "cer", "error", "eer") if name in scores)
        found |= {f"{split} {name}": number(scores[name]) for name in (*shown, *always)}
    return found


def curves(runs: Sequence[Logged]) -> list[Element]:
    """A chart for each metric that is ever above or below zero."""
    lines = (line for each in runs for line in each.lines if line["split"] != "test")
    metrics = dict.fromkeys(
        key for line in lines for key in line if line[key] and key not in _COUNTS
    )
    charts = []
    for metric in metrics:
        drawn, axes = pictures.chart("step")
        axes.xaxis.set(
            major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep="")
        )
        for each in runs:
            style: dict[str, Any] = {"color": each.colour}
            steps, values = _averaged(*each.series("train", metric))
            axes.plot(steps, values, ".-" if len(steps) < 2 else "-", alpha=0.6, **style)
            axes.plot(*_averaged(*each.series("valid", metric)), "o--", markersize=3.5, **style)
        charts.append(pictures.picture(drawn, metric))
    return charts


def _averaged(steps: list[int], values: list[float]) -> tuple[Any, Any]:
    if len(steps) <= _MOST_POINTS:
        return steps, values
    x, y = (
        [part.mean() for part in np.array_split(each, _MOST_POINTS)] for each in (steps, values)
    )
    return x, y


def differences(runs: Sequence[Logged]) -> Element:
    """A key that only some of the runs have is no difference among those."""
    keys = sorted({key for each in runs for key in each.settings})
    differing = [
        key for key in keys if len({repr(r.settings[key]) for r in runs if key in r.settings}) > 1
    ]
    if not differing:
        return tag("p", "The runs have the same settings.")
    columns = [{key: str(each.settings.get(key, "")) for key in differing} for each in runs]
    return _by_key(columns, runs)


def _by_key(columns: Sequence[dict[str, str]], runs: Sequence[Logged]) -> Element:
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = ([key, *(column.get(key, "") for column in columns)] for key in keys)
    return table(["", *(each.label() for each in runs)], rows)
