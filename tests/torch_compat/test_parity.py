"""With the same weights, our model and SpeechBrain's agree on real speech."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

pytest.importorskip("speechbrain")

import torch

from benchmarks.peer import Peer
from bestrq_jax.models.bestrq import Mask
from bestrq_jax.models.hashing import random_normal
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.torch_compat.bestrq import TABLE
from bestrq_jax.training.config import read_config
from tests.torch_compat.models import (
    TOLERANCE,
    assert_close,
    drawn_weights,
    our_chunks,
    our_frames,
    skeleton_of,
    speech,
)


class Twins(NamedTuple):
    task: Any
    skeleton: Any
    weights: Any
    ours: Any
    peer: Any


def twins(presets, overrides=None):
    config = read_config(f"bestrq:{presets}", overrides).config
    skeleton = skeleton_of(config)
    weights = drawn_weights(skeleton)
    peer = Peer(config.model).load_weights(weights).eval()
    return Twins(Pretraining(config, Path()), skeleton, weights, skeleton.bind(weights), peer)


@pytest.fixture(scope="module")
def small():
    return twins("small")


@pytest.fixture(scope="module")
def audio(shared_data):
    return speech(shared_data)


def with_remainder(audio, remainder):
    """Cut so that the count of feature frames leaves `remainder` when divided by four."""
    frames = len(audio) // 160 + 1
    return audio[: len(audio) - 160 * ((frames - remainder) % 4)]


def batch(audio):
    return torch.from_numpy(audio)[None]


@pytest.mark.parametrize(
    ("presets", "overrides"),
    [("demo", {}), ("demo,streaming", {}), ("demo", {"model.hop_ms": 20, "model.window_ms": 32})],
)
def test_features_equal_speechbrains(audio, presets, overrides):
    pair = twins(presets, overrides)
    # Digital silence reaches either floor.
    audio = np.pad(audio, (0, 3200))
    features, [frames] = jax.jit(pair.ours.encoder.features)(audio[None], np.array([len(audio)]))
    assert_close(np.asarray(features)[:, :frames], pair.peer.features(batch(audio)))


def test_targets_equal_speechbrains(small, audio):
    audio = with_remainder(audio, 1)

    @jax.jit
    def targets(model):
        features, _ = model.features(audio[None], np.array([len(audio)]))
        count = features.shape[1] // 4
        everywhere = Mask(np.arange(count)[None], np.array([count]), features)
        return model.loss(np.zeros((1, count, 144), np.float32), features, everywhere)[1].targets

    theirs = small.peer.targets(small.peer.pretraining_features(batch(audio)))
    assert len(theirs.unique()) > 40
    np.testing.assert_array_equal(targets(small.ours), theirs)


@pytest.mark.parametrize("remainder", range(4))
@pytest.mark.parametrize("chunks", [None, (8, 2), (13, None), (5, 0)])
def test_encoder_frames_equal_speechbrains(small, audio, chunks, remainder):
    audio = with_remainder(audio, remainder)
    theirs = small.peer.frames(batch(audio), chunks=chunks)[0]
    assert_close(our_frames(small.ours, audio, chunks), theirs)


@pytest.mark.slow
def test_encoder_frames_equal_speechbrains_at_the_recipes_size(audio):
    recipe, audio = twins(""), with_remainder(audio, 3)
    assert sum(parameter.numel() for parameter in recipe.peer.parameters()) == 94_029_024
    for chunks in (None, (8, 2)):
        theirs = recipe.peer.frames(batch(audio), chunks=chunks)[0]
        assert_close(our_frames(recipe.ours, audio, chunks), theirs)


@pytest.fixture(scope="module")
def loss_and_gradients(small):
    def mean_loss(params, row):
        loss = small.task.loss(small.skeleton.bind(small.weights | params), row, None)["loss"]
        return loss.total / loss.weight

    return jax.jit(jax.value_and_grad(mean_loss))


def step_off_the_kink(norm, _, output):
    """Moves each bias a little, so that zero lies midway between the outputs nearest to it.

    The leaky ReLU's slope jumps at zero. Among a million outputs, one is usually so near that
    rounding decides its side, and with it the fourth digit of the front end's gradients.
    """
    values = output.detach().flatten(0, 1)
    above, below = values.where(values > 0, 0.1).amin(0), values.where(values <= 0, -0.1).amax(0)
    norm.bias.data -= (above + below) / 2
    return output - (above + below) / 2


@pytest.mark.parametrize(("chunks", "remainder"), [(None, 0), ((8, 2), 1), ((13, None), 2)])
def test_loss_and_gradients_equal_speechbrains(small, loss_and_gradients, audio, chunks, remainder):
    row = {name: blank[None] for name, blank in small.task.blank(len(audio) + 3200).items()}
    audio = with_remainder(audio, remainder)
    positions = np.sort(np.random.default_rng(0).choice(len(audio) // 640, 48, replace=False))
    row["audio"][0, : len(audio)], row["samples"][0] = audio, len(audio)
    row["positions"][0, :48], row["masked"][0] = positions, 48
    row["chunk_size"][:], row["left_chunks"][:] = our_chunks(chunks)

    frames = row["audio"].shape[1] // 160 + 1
    noise = 0.1 * np.asarray(random_normal(row["noise_seed"][0], (frames, 80)))
    noise = noise.reshape(-1, 4, 80)[positions].reshape(-1, 80)
    peer, params = copy.deepcopy(small.peer), small.skeleton.partition(small.weights)[0]
    norms = [block.convs.norm_0.norm for block in peer.model[0].values()]
    for norm in norms:
        norm.register_forward_hook(step_off_the_kink)
    theirs = peer.loss(batch(audio), torch.from_numpy(positions), batch(noise), chunks=chunks)
    theirs.backward()
    for block, norm in zip(("first", "second"), norms, strict=True):
        params[f"encoder.front_end.{block}.norm.bias"] = norm.bias.detach().numpy()
    loss, gradients = loss_and_gradients(params, row)

    assert_close(loss, theirs)
    gradients = TABLE.only(small.skeleton.trained).to_torch(gradients)
    assert list(gradients) == [name for name, _ in peer.named_parameters()]
    for name, parameter in peer.named_parameters():
        assert_close(gradients[name], parameter.grad, name)
        # Some gradients are so small that anything would pass the absolute bound.
        error = np.linalg.norm(gradients[name] - parameter.grad.numpy())
        assert error < TOLERANCE * parameter.grad.norm(), name
