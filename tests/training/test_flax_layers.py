"""Flax's own layers, as the loop sets them up."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bestrq_jax.errors import UserError
from bestrq_jax.models.primitives import AXIS
from bestrq_jax.models.weights import Skeleton, weights_of
from bestrq_jax.training.flax_layers import builder, in_mode


def built(make):
    build = builder(SimpleNamespace(build_model=lambda rngs, dtype: make(rngs)), jnp.float32)
    return Skeleton(build), jax.jit(lambda: weights_of(build(nnx.Rngs(0))))()


def test_dropout_differs_by_seed_layer_and_use_and_is_off_in_evaluation():
    skeleton, weights = built(lambda rngs: nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in "ab"]))

    @jax.jit
    def masks(seed):
        first, second = in_mode(skeleton.bind(weights), seed)
        return jnp.stack([layer(jnp.ones(64)) for layer in (first, first, second)])

    drawn = np.concatenate([masks(np.uint32(seed)) for seed in (1, 2, 1)])
    assert len(np.unique(drawn[:6], axis=0)) == 6
    np.testing.assert_array_equal(drawn[6:], drawn[:3])
    np.testing.assert_array_equal(masks(None), 1)
    assert weights == {}


def test_batch_norm_over_devices_with_filler_is_flaxs_on_the_real_frames():
    x = np.random.default_rng(0).normal(3, 2, (3, 5, 4)).astype(np.float32)
    real = (np.arange(5) < np.array([[5], [2], [0]]))[..., None]
    skeleton, weights = built(lambda rngs: nnx.BatchNorm(4, momentum=0.8, rngs=rngs))

    def on_device(x, real):
        norm = in_mode(skeleton.bind(weights), jnp.uint32(0))
        return norm(x, mask=real), norm.mean[...], norm.var[...]

    def ours(x):
        y, mean, var = jax.vmap(on_device, axis_name=AXIS)(x, real)
        return jnp.sin(y[real[..., 0]]).sum(), (y[real[..., 0]], mean[2], var[2])

    def flaxs(x):
        norm = nnx.BatchNorm(4, momentum=0.8, rngs=nnx.Rngs(0))
        y = norm(x[real[..., 0]])
        return jnp.sin(y).sum(), (y, norm.mean[...], norm.var[...])

    results = (jax.tree.leaves(jax.jit(jax.grad(f, has_aux=True))(x)) for f in (ours, flaxs))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: nnx.Dict(window=jnp.ones(3)), "window is a bare array"),
        (lambda rngs: nnx.List([nnx.Linear(2, 2, rngs=rngs)] * 2), "0.* and 1.* are one"),
    ],
)
def test_an_array_that_cannot_be_saved_by_name_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        built(make)
