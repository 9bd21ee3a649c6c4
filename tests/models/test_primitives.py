"""Each hand-written primitive against the plain formula, gradients too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bestrq_jax.models import attention, depthwise, front_end, fused_attention, hashing, primitives
from bestrq_jax.models.front_end import FrontEnd
from bestrq_jax.models.layers import Initialiser, LayerNorm


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def assert_same(fast, plain, *arguments, tolerance=1e-5):
    def results(function):
        value, backward = jax.vjp(function, *arguments)
        return value, *backward(normal(*value.shape)[::-1])

    for ours, expected in zip(*jax.jit(lambda: (results(fast), results(plain)))(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [6, 7])
def test_matmul(dtype, tolerance, rows):
    a, b = normal(2, rows, 5), normal(2, 5, 3)
    assert_same(lambda a, b: primitives.matmul(a, b, dtype), jnp.matmul, a, b, tolerance=tolerance)


def test_cross_entropy():
    labels = np.array([0, 8, 3])
    assert_same(
        lambda logits: primitives.cross_entropy(logits, labels),
        lambda logits: -jax.nn.log_softmax(logits)[np.arange(3), labels],
        normal(3, 9),
    )


def test_argmax_takes_the_first_of_equals():
    x = np.round(normal(50, 9))
    np.testing.assert_array_equal(primitives.argmax(x), x.argmax(-1))


def test_layer_norm():
    plain = lambda x: jax.nn.standardize(x, epsilon=1e-5)  # noqa: E731
    assert_same(LayerNorm(8), plain, normal(3, 8))


def test_position_scores_follow_the_unsigned_distance():
    query, key = np.ogrid[:7, :7]
    assert_same(attention.by_key_square, lambda s: s[:, query, abs(query - key)], normal(2, 7, 7))


def test_depthwise_convolution_reads_no_further_than_its_reach():
    reach = np.random.default_rng(0).integers(0, 4, (2, 9))

    def plain(x, kernel):
        windows = jnp.stack([x[:, tap : tap + 9] for tap in range(5)], axis=2)
        return jnp.einsum("btkc,kc,btk->btc", windows, kernel, np.arange(-2, 3) <= reach[..., None])

    x, kernel, g = normal(2, 13, 3), normal(5, 3), normal(2, 9, 3)
    assert_same(lambda x, kernel: depthwise.depthwise_conv(x, kernel, reach), plain, x, kernel)
    # The form that a GPU takes.
    expected = jax.vjp(plain, x, kernel)[1](g)[1]
    np.testing.assert_allclose(depthwise.kernel_gradient_by_tap(x, g, reach), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "with_bias", "seed"),
    [(jnp.float32, 1e-5, True, np.uint32(7)), (jnp.bfloat16, 2e-2, False, None)],
)
def test_fused_attention_with_its_mask_and_dropout(dtype, tolerance, with_bias, seed):
    # Two tiles of queries and three of keys, neither whole. Late queries see nothing in the first.
    behind = np.arange(70)[:, None] + 80 - np.arange(150)
    visible = (abs(behind) < 40) & (np.arange(150) < np.array([150, 121])[:, None, None])

    def of(attend):
        return lambda q, k, v, bias=None: attend(q, k, v, bias, visible, seed, 0.1, dtype)

    arrays = [normal(3, 2, 70, 12), normal(3, 2, 150, 12) / 3, normal(3, 2, 150, 13)[..., 1:]]
    arrays += [normal(3, 2, 70, 150)] * with_bias
    assert_same(of(fused_attention.attend), of(attention.attend), *arrays, tolerance=tolerance)


def test_rotated_products_depend_on_the_distance_alone():
    table = attention.sinusoids(9, 8)
    q, k = (attention.rotate(jnp.tile(row, (9, 1)), table) for row in normal(2, 8))
    scores = np.asarray(q @ k.T)
    np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], atol=1e-5)
    assert abs(scores[0, 1] - scores[1, 0]) > 0.01


def test_the_front_end_is_two_convolutions():
    def build():
        sizes = {"mels": 12, "channels": (6, 4), "dropout": 0.1}
        return FrontEnd(**sizes, dtype=jnp.float32, init=Initialiser(np.uint32(1)))

    def plain(model):
        x = features[..., None]
        for block in (model.first, model.second):
            x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="reflect")
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, block.kernel[...], (2, 2), "VALID", None, None, layout
            )
            x = jax.nn.standardize(x + block.bias[...], (2, 3), epsilon=1e-5)
            x = jax.nn.leaky_relu(x * block.norm.scale[...] + block.norm.bias[...])
        return x.reshape(2, 5, -1)

    features, (shapes, tree) = normal(2, 20, 12) + 3, jax.tree.flatten(jax.eval_shape(build))
    assert_same(
        lambda *weights: tree.unflatten(weights)(features, np.array([20, 20]))[0],
        lambda *weights: plain(tree.unflatten(weights)),
        *(normal(*like.shape) + index / 9 for index, like in enumerate(shapes)),
        tolerance=1e-4,
    )


def test_the_front_ends_activation_has_the_gradient_of_its_dropout():
    seed = np.uint32(3)
    assert_same(
        lambda x: front_end.activate(x, 0.3, seed),
        lambda x: hashing.dropout(jax.nn.leaky_relu(x), 0.3, seed),
        normal(9, 11),
    )


def test_dropout_keeps_the_mean_and_draws_independently():
    seeds = [hashing.derive(np.uint32(5), salt) for salt in range(2)]
    one, other = (np.asarray(hashing.dropout(jnp.ones((500, 400)), 0.1, seed)) for seed in seeds)
    assert (one == 0).mean() == pytest.approx(0.1, abs=0.003)
    assert one.mean() == pytest.approx(1, abs=0.003)
    for a, b in [(one, other), (one[1:], one[:-1]), (one[:, 1:], one[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_noise_is_normal_and_does_not_depend_on_the_padding():
    noise = np.asarray(hashing.random_normal(np.uint32(1), (2000, 80)))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.01)
    assert (np.abs(noise) > 2).mean() == pytest.approx(0.0455, abs=0.002)
    np.testing.assert_array_equal(hashing.random_normal(np.uint32(1), (7, 80)), noise[:7])
