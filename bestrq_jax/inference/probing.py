"""How much a frozen encoder knows of a label, beside a random encoder and plain filterbanks."""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress, say, warn
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.labels import TRANSCRIPT, cells, keep, labelled
from bestrq_jax.data.sheets import column_names
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from bestrq_jax.inference import probe_fitting
from bestrq_jax.inference.batching import Compute, run_batches
from bestrq_jax.inference.clips import FileClip
from bestrq_jax.inference.encoder import CompiledEncoder
from bestrq_jax.inference.probe_fitting import Examples
from bestrq_jax.inference.view import Layers
from bestrq_jax.inference.windows import WINDOW_SECONDS
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import weights_of
from bestrq_jax.training.devices import DTYPES, resolve_precision
from bestrq_jax.training.saved import Saved

# Frames are held in memory, in fp16: 1.4 GB an hour at the recipe's size.
_HOURS_OF_FRAMES, _HOURS_POOLED = 1.0, 10.0


def probe(
    saved: Saved,
    train: str | os.PathLike[str],
    test: str | os.PathLike[str],
    target: str,
    *,
    root: str | None = None,
    hours: float | None = None,
    steps: int = 3000,
    seed: int = 0,
    precision: str = "auto",
    baselines: bool = True,
) -> dict[str, Any]:
    """The error with each kind of feature. Of more than `hours`, each side gives a fixed sample."""
    if not (steps > 0 and 0 <= seed < 2**32 and (hours is None or hours > 0)):
        raise UserError("steps and hours must be above 0, and the seed from 0 to 2**32 - 1.")
    [target], encoder = column_names([target]), CompiledEncoder(saved)
    by_frame = target == TRANSCRIPT
    hours = hours or (_HOURS_OF_FRAMES if by_frame else _HOURS_POOLED)
    corpora = [_rows(data, root, target, hours) for data in (train, test)]
    if not by_frame:
        _check_classes(corpora[0], corpora[1], target)
    every_layer: dict[str, Any] = {"chunking": None, "layers": Layers(None, encoder.depth)}
    kinds: dict[str, Compute] = {"pretrained": partial(encoder.encode, **every_layer)}
    if baselines:
        untrained = CompiledEncoder(_untrained(saved, seed, precision))
        kinds["random"] = partial(untrained.encode, **every_layer)
        kinds["filterbank"] = jit(partial(_stacked_filterbanks, encoder))
    fit = probe_fitting.probe_transcripts if by_frame else probe_fitting.probe_labels
    found, channel = {}, saved.config.data.channel
    for kind, compute in kinds.items():
        sides = [_examples(compute, encoder, corpus, target, channel) for corpus in corpora]
        probe_fitting.standardise(*sides)
        found[kind] = fit(sides[0], sides[1], steps, seed)
        say(f"{kind}: {found[kind]['error']:.4f}")
        counts = {"train_utterances": len(sides[0].targets), "utterances": len(sides[1].targets)}
        del sides
    result = {kind: each["error"] for kind, each in found.items()}
    result |= {"metric": "cer" if by_frame else "error", "target": target, **counts}
    if by_frame:
        result["wer"] = {kind: each["wer"] for kind, each in found.items()}
    return result | {"layer_weights": found["pretrained"]["layers"], "step": saved.step}


def _rows(data: str | os.PathLike[str], root: str | None, target: str, hours: float) -> Corpus:
    corpus = labelled(load_corpus(os.fspath(data), root=root), target)
    short = corpus.samples <= WINDOW_SECONDS * SAMPLE_RATE
    if not short.any():
        raise UserError(f"all the audio in {data} is over {WINDOW_SECONDS:g} s long. Cut it first.")
    corpus = keep(corpus, short, f"over {WINDOW_SECONDS:g} s")
    if corpus.seconds <= 3600 * hours:
        return corpus
    order = np.random.default_rng(0).permutation(len(corpus))
    count = np.searchsorted(np.cumsum(corpus.samples[order]), 3600 * hours * SAMPLE_RATE) + 1
    say(f"Using {count:,} of the {len(corpus):,} utterances in {data}; --hours takes more.")
    return corpus.take(np.sort(order[:count]))


def _check_classes(train: Corpus, test: Corpus, target: str) -> None:
    known, asked = set(cells(train, target)), set(cells(test, target))
    if len(known) < 2 or known.isdisjoint(asked):
        raise UserError(
            f"{target} has {len(known):,} value(s) in the training data, and {len(known & asked)}"
            " of them in the test. A probe needs several, and the same ones on both sides."
        )
    if unseen := sorted(asked - known):
        warn(f"the test has {len(unseen):,} value(s) of {target} that training lacks: {unseen[0]}")


def _untrained(saved: Saved, seed: int, precision: str) -> Saved:
    """The same model with first weights, and the same features."""
    build = partial(saved.task.build_model, dtype=DTYPES[resolve_precision(precision)])
    drawn = jax.jit(lambda seed: weights_of(build(nnx.Rngs(jax.random.key(seed))), nnx.Param))
    place = next(iter(saved.weights.values())).sharding
    return saved._replace(weights=saved.weights | jax.device_put(drawn(np.uint32(seed)), place))


def _stacked_filterbanks(
    encoder: CompiledEncoder, audio: jax.Array, samples: jax.Array
) -> jax.Array:
    """One layer, at the encoder's frame rate. Normalising would remove the speaker and channel."""
    filterbank = encoder.module.filterbank
    decibels = filterbank(audio, samples)
    return jnp.reshape(decibels, (len(audio), 1, -1, filterbank.subsampling * filterbank.mels))


def _examples(
    compute: Compute, encoder: CompiledEncoder, corpus: Corpus, target: str, channel: int | None
) -> Examples:
    clips, found = [FileClip(utterance, channel) for utterance in corpus], {}
    with progress("computing features", len(clips)) as advance:
        for index, result in run_batches(compute, clips, stride=encoder.stride):
            advance()
            if isinstance(result, BadAudio):
                warn(f"left out {result}")
                continue
            x = result[:, : encoder.frames(clips[index].samples)]
            if target == TRANSCRIPT:
                found[index] = x.astype(np.float16)
            else:
                found[index] = np.concatenate([x.mean(1), x.std(1)], axis=-1)[:, None]
    if not found:
        raise UserError(f"none of the audio in {corpus.origins[0].location} could be read.")
    rows = sorted(found)
    return Examples([found[row] for row in rows], [corpus[row].labels[target] for row in rows])
