from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bestrq_jax.models import lstm_loop
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.recurrent import LSTM, GRUCell
from bestrq_jax.torch_compat.recurrent import lstm
from bestrq_jax.torch_compat.table import Table
from tests.models.random_weights import assert_same_gradients, draw, quick_jit, skeleton_of

BUILD = partial(LSTM, 5, 6, layers=2, bidirectional=True, dropout=0.5)
LENGTHS = np.array([7, 4, 1, 0])
REAL = np.arange(7) < LENGTHS[:, None]
INPUTS, DIRECTION = (np.random.default_rng(0).normal(size=(4, 7, n)).astype("f") for n in (5, 12))


def differentiated(skeleton):
    @quick_jit
    def run(weights, x):
        y, pull = jax.vjp(lambda weights, x: skeleton.bind(weights)(x, LENGTHS), weights, x)
        return y, *pull(DIRECTION)

    return partial(run, draw(skeleton))


@pytest.fixture(scope="module")
def run():
    return differentiated(skeleton_of(BUILD))


def test_outputs_and_gradients_are_those_of_a_packed_torch_lstm(run):
    torch = pytest.importorskip("torch")
    pairs = lstm("", "rnn", layers=2, bidirectional=True)
    table = Table([pair._replace(ours=pair.ours[1:]) for pair in pairs])
    peer = torch.nn.LSTM(5, 6, num_layers=2, bidirectional=True)
    tensors = table.to_torch(draw(skeleton_of(BUILD)))
    peer.load_state_dict({key[4:]: torch.from_numpy(value) for key, value in tensors.items()})
    x = torch.tensor(INPUTS[:3], requires_grad=True)
    packed = peer(torch.nn.utils.rnn.pack_padded_sequence(x, LENGTHS[:3], batch_first=True))[0]
    expected, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    expected.backward(torch.from_numpy(DIRECTION[:3]))

    y, of_weights, of_x = run(INPUTS)
    np.testing.assert_allclose(y[:3], expected.detach(), atol=1e-5)
    np.testing.assert_allclose(of_x[:3], x.grad, atol=1e-5)
    assert_same_gradients(table, of_weights, peer, "rnn")


def test_padding_reaches_neither_outputs_nor_gradients(run):
    clean, spoilt = run(INPUTS), run(np.where(REAL[..., None], INPUTS, np.float32("nan")))
    jax.tree.map(np.testing.assert_array_equal, spoilt, clean)
    y, _, of_x = jax.device_get(spoilt)
    assert y[REAL].all() and not y[~REAL].any() and not of_x[~REAL].any()


def test_first_weights_are_uniform_or_orthogonal():
    cell = quick_jit(lambda: GRUCell(9, 16, orthogonal=True, init=Initialiser(jnp.uint32(0))))()
    hidden, inputs = np.asarray(cell.hidden_kernel[...]), np.asarray(cell.input_kernel[...])
    np.testing.assert_allclose(hidden @ hidden.T, np.eye(16), atol=1e-5)
    assert 0.24 < np.abs(inputs).max() < 0.25


@pytest.mark.slow
def test_the_form_for_wide_layers_gives_the_same(run, monkeypatch):
    usual = run(INPUTS)
    monkeypatch.setattr(lstm_loop, "_WIDE", 1)
    wide = differentiated(skeleton_of(BUILD))(INPUTS)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), wide, usual)


@pytest.mark.slow
def test_bf16_products_stay_close_to_fp32(run):
    rounded = differentiated(skeleton_of(BUILD, jnp.bfloat16))(INPUTS)
    for ours, exact in zip(jax.tree.leaves(rounded), jax.tree.leaves(run(INPUTS)), strict=True):
        assert ours.dtype == np.float32
        assert 0 < np.abs(ours - exact).max() < 0.05 * np.abs(exact).max()
