"""A corpus's feature statistics, gathered once so that any run can later be made to stream."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bestrq_jax.audio.features import Filterbank
from bestrq_jax.audio.normalisation import Normaliser, Statistics, gather_statistics
from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.errors import UserError
from bestrq_jax.models.primitives import jit

_FILE = "feature_statistics.json"
_SAMPLE_SECONDS = 3600
_BLOCK_FRAMES = 512


def write(assets: Path, corpus: Corpus, filterbank: Filterbank, channel: int | None) -> None:
    statistics = gather_statistics(_features(corpus, filterbank, channel))
    values = {name: np.asarray(value).tolist() for name, value in statistics._asdict().items()}
    (assets / _FILE).write_text(json.dumps(values))


def install(assets: Path, normaliser: Normaliser) -> None:
    # Statistics that came with the weights stay: the weights may depend on them.
    if not normaliser.frames[...]:
        normaliser.store(Statistics(**json.loads((assets / _FILE).read_text())))


def _features(corpus: Corpus, filterbank: Filterbank, channel: int | None) -> Iterator[np.ndarray]:
    """The causal features of a fixed sample of about an hour, in blocks of one shape."""
    rows = min(len(corpus), int(_SAMPLE_SECONDS * SAMPLE_RATE / corpus.samples.mean()) + 1)
    decibels = jit(replace(filterbank, fixed_floor=True).decibels)
    hop, window = filterbank.hop, filterbank.window
    span = (_BLOCK_FRAMES - 1) * hop + window
    errors = []
    for row in np.random.default_rng(0).choice(len(corpus), rows, replace=False):
        try:
            audio = corpus[int(row)].read(channel)
        except BadAudio as error:
            # Training names and counts it on getting there.
            errors.append(error)
            continue
        frames = filterbank.frames(len(audio))
        audio = np.pad(audio, (window // 2, span))
        for start in range(0, frames, _BLOCK_FRAMES):
            block = decibels(audio[None, start * hop : start * hop + span])
            yield np.asarray(block)[0, : frames - start]
    if len(errors) == rows:
        raise UserError(f"none of {rows} training files could be read, as {errors[0]}")
