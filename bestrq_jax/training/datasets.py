"""A run's lists of utterances: chosen and frozen at its first start, reopened at every other."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.console import say
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.origin import split_sources
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.data.selection import fit_durations
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.data.text import load_text
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.protocol import Corpora, Task
from bestrq_jax.training.run import Run
from bestrq_jax.training.units import TEXT, units_of

SOUND_KEYS = ("noise", "rir")
SOURCE_KEYS = ("train", "valid", "test", *SOUND_KEYS)

_FEW_BAD = 10


def check_bad_share(bad: float, total: float, most: float, what: str) -> None:
    """Ten bad files or fewer pass at any share, unless nothing else is left or `most` is 0."""
    if bad > most * total and (bad > _FEW_BAD or bad == total or most == 0):
        raise UserError(
            f"{bad:,.0f} of {total:,.0f} {what} could not be read; the warnings say why. That is"
            f" over data.max_bad_share ({most:g}). Repair the data, or raise that share."
        )


def scan(
    config: ConfigDict, sources: str, *, splits: str | None = None, cache: Path | None = None
) -> Corpus:
    if units_of(config) is TEXT:
        return load_text(sources, splits)
    corpus = load_corpus(sources, root=config.data.root, splits=splits, cache=cache)
    bad = len(corpus.left_out)
    check_bad_share(bad, bad + len(corpus), config.data.max_bad_share, f"files in {sources}")
    return corpus


def select(corpus: Corpus, config: ConfigDict, task: Task, *, training: bool) -> Corpus:
    """Applies the bounds on duration. Evaluation takes every clip, however short."""
    low, high = config.data.min_seconds if training else 0, config.data.max_seconds
    kept, report = fit_durations(
        task.admit(corpus), min_seconds=low, max_seconds=high, split_long=task.splits_long_audio
    )
    if not len(kept):
        raise UserError(
            f"none of the {len(corpus):,} utterances lasts from {low:g} to {high:g} s. Change"
            " data.min_seconds or data.max_seconds."
        )
    if report.too_short:
        short = duration(report.too_short_seconds)
        say(f"Left out {report.too_short:,} utterances under {low:g} s ({short}).")
    if report.too_long:
        long = duration(report.too_long_seconds)
        say(f"Left out {report.too_long:,} utterances over {high:g} s ({long}).")
    if report.split:
        say(f"Split {report.split:,} recordings over {high:g} s into {report.windows:,} windows.")
    return kept


def sounds(config: ConfigDict, cache: Path | None = None) -> Corpora:
    data = config.data
    return {key: scan(config, data[key], cache=cache) for key in SOUND_KEYS if data[key]}


def freeze(run: Run, config: ConfigDict, task: Task, parent: Path | None) -> None:
    data, cache = config.data, run.data / "scan"
    _weights(config)
    task.begin(parent)
    # The small ones first, so that a mistake in them shows before a long scan.
    corpora = sounds(config, cache) | {
        split: select(scan(config, data[split], cache=cache), config, task, training=False)
        for split in ("valid", "test")
        if data[split]
    }
    train = scan(config, data.train, splits=data.splits, cache=cache)
    corpora["train"] = select(train, config, task, training=True)
    corpora = task.prepare(task.split(corpora), parent)
    run.data.mkdir(exist_ok=True)
    _file(run, "test").unlink(missing_ok=True)
    for split, corpus in corpora.items():
        corpus.save(_file(run, split))


def reopen(run: Run, config: ConfigDict) -> Corpora:
    """Refuses sources that are not the frozen ones, wherever those are now."""
    data = config.data
    sources = {key: data[key] for key in SOURCE_KEYS}
    # Those that were not given, and yet were frozen, are parts of the training data.
    for split in ("valid", "test"):
        if not data[split] and (split == "valid" or _file(run, split).exists()):
            sources[split] = data.train
    return {
        split: Corpus.open(_file(run, split), source, root=data.root)
        for split, source in sources.items()
        if source
    }


def training_plan(corpus: Corpus, config: ConfigDict) -> TrainingPlan:
    weights = _weights(config)
    if weights and not np.bincount(corpus.source, minlength=len(weights)).all():
        raise UserError("data.weights needs training audio in each source, and one has none.")
    return TrainingPlan(
        corpus.samples,
        seconds_per_update=config.train.seconds_per_update,
        rows_per_update=config.train.rows_per_update,
        epochs=config.train.epochs,
        seed=config.seed,
        most_buckets=config.data.buckets,
        source=corpus.source,
        weights=weights,
    )


def make_absolute(config: ConfigDict) -> None:
    """So that the stored config means the same from any directory."""
    for key in SOURCE_KEYS:
        if config.data[key]:
            paths = split_sources(config.data[key])
            config.data[key] = ",".join(str(path.absolute()) for path in paths)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.2f} h"


def _file(run: Run, split: str) -> Path:
    return run.data / f"{split}.arrow"


def _weights(config: ConfigDict) -> list[float] | None:
    text, sources = config.data.weights, len(split_sources(config.data.train))
    if text is None:
        return None
    try:
        weights = [float(part) for part in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != sources or not all(0 < weight < np.inf for weight in weights):
        raise UserError(
            f'data.weights is "{text}". Give a number above 0 for each of the {sources} sources in'
            " data.train, separated by commas."
        )
    return weights
