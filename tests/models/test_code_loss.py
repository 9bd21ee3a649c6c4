import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bestrq_jax.models.code_loss import Heads, Objective, Wanted, code_loss
from bestrq_jax.models.quantizer import Codebook

FRAMES, WIDTH = 40, 6


def drawn(books, codes, frames=FRAMES):
    rng = np.random.default_rng(books)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    rows = normal(books, codes, 4)
    return (
        normal(frames, WIDTH),
        Heads(normal(books, WIDTH, codes), normal(books, codes)),
        Codebook(normal(books, 10, 4), rows / np.linalg.norm(rows, axis=-1, keepdims=True)),
        Wanted(normal(frames, 10), np.float32(np.arange(frames) % 4 > 0)),
    )


@jax.jit
def mean_loss(encoded, heads, codebooks, wanted):
    total, _ = code_loss(encoded, heads, codebooks, wanted, Objective(jnp.float32))
    return total / wanted.weight.sum()


def test_four_codebooks_with_zero_logits_give_the_log_of_one_codebooks_size():
    encoded, heads, *rest = drawn(4, 8192)
    zeros = jax.tree.map(np.zeros_like, heads)
    assert mean_loss(encoded, zeros, *rest) == pytest.approx(math.log(8192), abs=1e-5)


def test_four_copies_of_a_codebook_and_head_give_the_loss_of_one():
    encoded, *one, wanted = drawn(1, 8192)
    copies = jax.tree.map(lambda x: x.repeat(4, 0), one)
    assert mean_loss(encoded, *copies, wanted) == pytest.approx(mean_loss(encoded, *one, wanted))


@pytest.mark.parametrize("kl_weight", [0.0, 0.3])
def test_the_loss_and_its_gradients_are_the_plain_formulas(kl_weight):
    encoded, heads, codebooks, wanted = drawn(3, 20)

    def ours(encoded, heads):
        objective = Objective(jnp.float32, kl_weight, 0.2)
        return 5 * code_loss(encoded, heads, codebooks, wanted, objective)[0]

    def plain(encoded, heads):
        log_p = jax.nn.log_softmax(encoded @ heads.kernel + heads.bias[:, None])
        projected = wanted.stacked @ codebooks.projection
        cosines = projected / np.linalg.norm(projected, axis=-1, keepdims=True) @ codebooks.codes.mT
        soft = jax.nn.softmax(cosines / 0.2)
        losses = -jnp.take_along_axis(log_p, cosines.argmax(-1, keepdims=True), -1)[..., 0]
        losses += kl_weight * (soft * (jnp.log(soft) - log_p)).sum(-1)
        return 5 * losses.mean(0) @ wanted.weight

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(encoded, heads) for f in (ours, plain)
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, expected)


def test_sixteen_codebooks_never_hold_all_their_logits():
    compiled = jax.jit(jax.grad(mean_loss, (0, 1))).lower(*drawn(16, 512, 1000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4 * 512 * 1000)
