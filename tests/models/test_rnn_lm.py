from functools import partial

import jax
import numpy as np
import pytest

from bestrq_jax.models.rnn_lm import LanguageModel
from bestrq_jax.torch_compat import seq2seq_tables as tables
from tests.models.random_weights import (
    assert_same_gradients,
    draw,
    parameter_count,
    quick_jit,
    skeleton_of,
)

TEMPLATE = {"vocabulary": 11, "embedding": 5, "layers": 2, "width": 6, "dense_width": 0}
DECODING = TEMPLATE | {"dense_width": 7}
TOKENS = np.random.default_rng(0).integers(0, 11, (3, 6))


@pytest.mark.parametrize(
    ("sizes", "count"),
    [({}, 4_447_208), ({"embedding": 128, "width": 2048, "dense_width": 512}, 53_104_104)],
)
def test_full_sizes_have_the_references_parameter_counts(sizes, count):
    assert parameter_count(skeleton_of(partial(LanguageModel, **sizes))) == count


@pytest.mark.parametrize("sizes", [DECODING, pytest.param(TEMPLATE, marks=pytest.mark.slow)])
def test_scores_and_gradients_are_speechbrains(sizes):
    pytest.importorskip("speechbrain")
    import torch

    from tests.models.peer_seq2seq import PeerLM

    skeleton = skeleton_of(partial(LanguageModel, **sizes))
    weights, direction = draw(skeleton), np.random.default_rng(1).normal(size=(3, 6, 11))
    peer = PeerLM(sizes).load_weights(weights)
    expected, _ = peer(torch.from_numpy(TOKENS))
    expected.backward(torch.from_numpy(direction))

    @quick_jit
    def run(weights):
        logits, pull = jax.vjp(lambda weights: skeleton.bind(weights)(TOKENS), weights)
        return logits, *pull(np.float32(direction))

    logits, gradients = run(weights)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-5)
    assert_same_gradients(tables.language_model(sizes), gradients, peer, "lm")


def test_steps_give_the_whole_sequences_scores_and_only_a_seed_drops_out():
    skeleton = skeleton_of(partial(LanguageModel, **DECODING, dropout=0.3))

    @quick_jit
    def run(weights):
        model = skeleton.bind(weights)
        start = model.initial_state(len(TOKENS))
        _, stepped = jax.lax.scan(lambda state, x: model.step(x, state)[::-1], start, TOKENS.T)
        return stepped.swapaxes(0, 1), model(TOKENS), model(TOKENS, seed=np.uint32(1))

    stepped, whole, dropped = jax.device_get(run(draw(skeleton)))
    np.testing.assert_allclose(stepped, whole, atol=1e-5)
    assert np.abs(dropped - whole).mean() > 0.1


@pytest.mark.parametrize(("sizes", "template"), [(TEMPLATE, True), (DECODING, False)])
def test_a_file_of_either_class_gives_back_its_sizes_and_weights(sizes, template):
    skeleton = skeleton_of(partial(LanguageModel, **sizes))
    table, weights = tables.language_model(sizes, file="model", template=template), draw(skeleton)
    tensors = table.to_torch(weights)
    assert ("model.rnn.weight_hh_l1" if template else "model.rnn.rnn.weight_hh_l1") in tensors
    assert tables.is_template(tensors, file="model") == template
    assert tables.language_model_sizes(tensors, "a file", file="model") == sizes
    np.testing.assert_equal(table.from_torch(tensors, skeleton.shapes), weights)
