"""The pairs of recurrent layers and of batch norm, for the tables of the models that use them."""

import numpy as np

from bestrq_jax.torch_compat.table import TRANSPOSED, Constant, Pair, layer_norm, under


def gates(ours: str, theirs: str, suffix: str = "") -> list[Pair]:
    """A `GRUCell`, or one direction of one layer of an `LSTM`."""
    return under(
        ours,
        theirs,
        Pair("input_kernel", f"weight_ih{suffix}", TRANSPOSED),
        Pair("hidden_kernel", f"weight_hh{suffix}", TRANSPOSED),
        Pair("input_bias", f"bias_ih{suffix}"),
        Pair("hidden_bias", f"bias_hh{suffix}"),
    )


def lstm(ours: str, theirs: str, *, layers: int = 1, bidirectional: bool = False) -> list[Pair]:
    """`theirs` names a `torch.nn.LSTM`."""
    return [
        pair
        for layer in range(layers)
        for way, ending in enumerate(["", "_reverse"][: 1 + bidirectional])
        for pair in gates(f"{ours}.layers.{layer}.{way}", theirs, f"_l{layer}{ending}")
    ]


def batch_norm(ours: str, theirs: str) -> list[Pair]:
    """Its table also needs `batches_tracked`."""
    statistics = Pair("mean", "running_mean"), Pair("variance", "running_var")
    return [*layer_norm(ours, theirs), *under(ours, theirs, *statistics)]


def batches_tracked(theirs: str) -> Constant:
    """A batch norm with a momentum never reads this count, but a strict load asks for it."""
    return Constant(f"{theirs}.num_batches_tracked", lambda _: np.zeros((), np.int64))
