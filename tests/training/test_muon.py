"""Muon orthogonalises the changes of the encoder's matrices, and leaves the rest to AdamW."""

from pathlib import Path

import jax
import numpy as np
import pytest

from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.optimiser import _MUON_MATRIX, Optimiser
from bestrq_jax.training.steps import Steps
from tests.support import tiny_request

LAYERS = "encoder.conformer.layers"
MATRIX, DEPTHWISE = f"{LAYERS}.first_ffn.expand.kernel", f"{LAYERS}.convolution.kernel"
SHAPES = {MATRIX: (2, 16, 64), DEPTHWISE: (2, 7, 16), "head.kernel": (16, 32)}


def update(name, gradients, params=None, state=None, **settings):
    optimiser = Optimiser.of(tiny_request({"train.optimiser": name}).config)._replace(**settings)
    params = params or jax.tree.map(np.zeros_like, gradients)
    state, rates = state or optimiser.initial_state(params), np.ones(2, np.float32)
    step = jax.jit(lambda *arrays: optimiser.update(*arrays, 1.0, 1.0, rates, scaled=False)[:2])
    return jax.device_get(step(params, state, gradients))


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("seed", range(3))
def test_each_layer_moves_evenly_against_its_gradient(seed):
    gradients = drawn(seed)
    # Uneven directions within a layer, and uneven layers.
    gradients[MATRIX] *= np.float32(np.geomspace(1, 20, 16)[:, None] * [[[1]], [[100]]])
    (changes, _), (of_adam, _) = update("muon", gradients), update("adamw", gradients)
    left, _, right = np.linalg.svd(gradients[MATRIX], full_matrices=False)
    along = -left.mT @ changes[MATRIX] @ right.mT / (0.2 * np.sqrt(64))
    np.testing.assert_allclose(along, np.stack([np.eye(16)] * 2), atol=0.33)
    np.testing.assert_allclose(along * (1 - np.eye(16)), 0, atol=1e-3)
    for name in (DEPTHWISE, "head.kernel"):
        np.testing.assert_allclose(changes[name], of_adam[name], rtol=1e-6)


def test_without_a_gradient_weights_only_decay():
    params = drawn(0)
    after, _ = update("muon", jax.tree.map(np.zeros_like, params), params, weight_decay=0.25)
    np.testing.assert_allclose(after[MATRIX], 0.75 * params[MATRIX], rtol=1e-6)


def test_an_update_that_is_not_finite_changes_nothing():
    params, state = update("muon", drawn(0))
    gradients = drawn(1)
    gradients[MATRIX][0, 0, 0] = np.inf
    after, later = update("muon", gradients, params, state)
    np.testing.assert_equal((after, later["mu"], later["nu"]), (params, state["mu"], state["nu"]))


def test_it_takes_every_matrix_of_the_conformer():
    config = tiny_request().config
    names = Steps(Pretraining(config, Path()), config, Devices()).skeleton.trained
    left = {name for name in names if name.endswith(".kernel") and not _MUON_MATRIX.fullmatch(name)}
    front_end = {f"encoder.front_end.{block}.kernel" for block in ("first", "second")}
    assert left == {DEPTHWISE, "head.kernel", *front_end}
