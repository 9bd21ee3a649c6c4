"""Fitting a probe to features that are held in memory, and measuring its error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bestrq_jax.data.plan import EvaluationPlan, Plan, TrainingPlan
from bestrq_jax.data.tokenizer import characters
from bestrq_jax.decoding.ctc import greedy
from bestrq_jax.decoding.errors import error_rates
from bestrq_jax.models.ctc import ctc_loss
from bestrq_jax.models.hashing import Seed, derive
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import argmax, cross_entropy, jit
from bestrq_jax.models.probes import FrameProbe, LabelProbe
from bestrq_jax.tasks.recognition import case_of

_RATE, _DECAY = 3e-3, 0.01
_LABEL_ROWS, _FRAME_ROWS, _SHAPES = 64, 8, 2
# What the batch plan takes for a frame's length.
_FRAME_SAMPLES = 640


class Examples(NamedTuple):
    features: list[np.ndarray]
    """Each utterance's, as (layers, frames, width). Pooled ones have one frame."""
    targets: list[str]


def standardise(train: Examples, test: Examples) -> None:
    """Scales each feature of each layer by the training frames' statistics, in place."""
    count = sum(x.shape[1] for x in train.features)
    mean = sum(x.sum(1, np.float64, keepdims=True) for x in train.features) / count
    squares = sum(np.square(x - mean).sum(1, keepdims=True) for x in train.features)
    std = np.sqrt(squares / count)
    for x in (*train.features, *test.features):
        x[...] = (x - mean) / np.maximum(std, 1e-3)


def probe_labels(train: Examples, test: Examples, steps: int, seed: int) -> dict[str, Any]:
    classes, labels = np.unique(train.targets, return_inverse=True)
    x, unseen = (np.stack(each.features)[:, :, 0] for each in (train, test))
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(x), size=_LABEL_ROWS) for _ in repeat(None))

    def loss(probe: LabelProbe, seed: Seed, x: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(probe(x, seed), labels).mean()

    sizes = (*x.shape[1:], len(classes))
    probe = _fit(LabelProbe, sizes, loss, ((x[rows], labels[rows]) for rows in draws), steps, seed)
    guesses = classes[np.asarray(jit(LabelProbe.__call__)(probe, unseen)).argmax(-1)]
    return {"error": float(np.mean(guesses != test.targets)), "layers": _shares(probe)}


def probe_transcripts(train: Examples, test: Examples, steps: int, seed: int) -> dict[str, Any]:
    """The error is that of characters, since so small a model spells few words right."""
    tokenizer = characters(train.targets)
    tokens = [np.array(tokenizer.encode(text)) for text in train.targets]
    plan = TrainingPlan(
        _samples(train), rows_per_update=_FRAME_ROWS, epochs=steps, seed=seed, most_buckets=_SHAPES
    )

    def with_labels(rows: np.ndarray, x: np.ndarray, frames: np.ndarray) -> tuple:
        labels, lengths = np.zeros((len(x), x.shape[2]), np.int32), np.zeros_like(frames)
        for slot, row in enumerate(rows):
            lengths[slot] = len(tokens[row])
            labels[slot, : lengths[slot]] = tokens[row][: x.shape[2]]
        return x, frames, labels, lengths

    def loss(
        probe: FrameProbe, seed: Seed, x: jax.Array, frames: jax.Array, *text: Any
    ) -> jax.Array:
        return ctc_loss(probe(x, frames, seed), frames, *text)[0].sum() / frames.sum()

    layers, _, width = train.features[0].shape
    batches = (with_labels(*batch) for batch in _padded(train.features, plan))
    probe = _fit(FrameProbe, (layers, width, tokenizer.size), loss, batches, steps, seed)
    likeliest, heard = jit(lambda probe, x, frames: argmax(probe(x, frames))), {}
    for rows, x, frames in _padded(test.features, EvaluationPlan(_samples(test), 1)):
        for row, best, count in zip(
            rows, np.asarray(likeliest(probe, x, frames)), frames, strict=False
        ):
            heard[row] = tokenizer.decode(greedy(best[:count]).tokens)
    rates = error_rates(
        map(case_of(tokenizer), test.targets), map(heard.__getitem__, sorted(heard))
    )
    return {"error": rates["cer"], "wer": rates["wer"], "layers": _shares(probe)}


def _fit(
    kind: type,
    sizes: tuple,
    loss: Callable[..., Any],
    batches: Iterable[tuple],
    steps: int,
    seed: int,
) -> Any:
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.linear_schedule(_RATE, 0, steps), weight_decay=_DECAY),
    )

    @jit
    def start(seed: Seed) -> tuple[Any, Any]:
        probe = kind(*sizes, Initialiser(seed))
        return probe, optimiser.init(probe)

    @jit
    def update(probe: Any, state: Any, seed: Seed, step: Seed, batch: tuple) -> tuple[Any, Any]:
        gradients = jax.grad(loss)(probe, derive(~seed, step), *batch)
        changes, state = optimiser.update(gradients, state, probe)
        return jax.tree.map(jnp.add, probe, changes), state

    probe, state = start(np.uint32(seed))
    for step, batch in enumerate(islice(batches, steps)):
        probe, state = update(probe, state, np.uint32(seed), np.uint32(step), batch)
    return probe


def _samples(examples: Examples) -> np.ndarray:
    return np.array([x.shape[1] * _FRAME_SAMPLES - 1 for x in examples.features])


def _padded(features: Sequence[np.ndarray], plan: Plan) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of the plan's rows, their features and their counts of frames."""
    layers, _, width = features[0].shape
    for bucket, members, _ in (group for update in range(len(plan)) for group in plan[update]):
        time = plan.buckets[bucket].longest // _FRAME_SAMPLES + 1
        for rows in np.array_split(members, -(-len(members) // _FRAME_ROWS)):
            x = np.zeros((_FRAME_ROWS, layers, time, width), features[0].dtype)
            frames = np.zeros(_FRAME_ROWS, np.int32)
            for slot, row in enumerate(rows):
                frames[slot] = features[row].shape[1]
                x[slot, :, : frames[slot]] = features[row]
            yield rows, x, frames


def _shares(probe: LabelProbe | FrameProbe) -> list[float]:
    return [round(share, 3) for share in probe.mix.shares.tolist()]
