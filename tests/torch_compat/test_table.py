"""The walker, on a made-up model and without PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat.table import LAYER, Constant, Layout, Pair, Table, linear, under

TABLE = Table(
    [*under("stack", f"net.{LAYER}", *linear("dense", "fc")), Pair("gain", "net.gain")],
    [Constant("net.ramp", lambda weights: np.arange(weights["gain"].shape[0]))],
)
WEIGHTS = {
    "stack.dense.kernel": np.arange(24.0).reshape(2, 3, 4),
    "stack.dense.bias": np.arange(8.0).reshape(2, 4),
    "gain": np.ones(5),
}


def test_stacked_layers_are_listed_one_after_another():
    tensors = TABLE.to_torch(WEIGHTS)
    layers = [f"net.{layer}.fc.{part}" for layer in (0, 1) for part in ("weight", "bias")]
    assert list(tensors) == [*layers, "net.gain", "net.ramp"]
    np.testing.assert_array_equal(tensors["net.1.fc.weight"], WEIGHTS["stack.dense.kernel"][1].T)


@settings(max_examples=30)
@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.booleans())
def test_any_layout_is_undone(data, shape, flattened):
    axes = tuple(data.draw(st.permutations(range(len(shape)))))
    layout = Layout(axes, lambda shape: (int(np.prod(shape)),)) if flattened else Layout(axes)
    table, weights = (
        Table([Pair("w", "net.w", layout)]),
        {"w": np.arange(np.prod(shape)).reshape(shape)},
    )
    tensors = table.to_torch(weights)
    assert tensors["net.w"].flags.c_contiguous
    np.testing.assert_array_equal(table.from_torch(tensors, weights)["w"], weights["w"])


def test_no_array_of_ours_is_dropped_silently():
    with pytest.raises(UserError, match="unknown adapter"):
        TABLE.to_torch(WEIGHTS | {"adapter": np.ones(1)})
    with pytest.raises(UserError, match="unknown adapter"):
        TABLE.from_torch(TABLE.to_torch(WEIGHTS), WEIGHTS | {"adapter": np.ones(1)})
