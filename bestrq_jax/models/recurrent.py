"""The LSTM and the GRU cell, with PyTorch's gates, both of its biases and its first weights."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.hashing import Seed, dropout, fold, random_normal
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.lstm_loop import LSTMState, activate, advance, recur
from bestrq_jax.models.primitives import project


class Gates(nnx.Module):
    """The weights of `count` gates. `orthogonal` is SpeechBrain's `re_init`."""

    def __init__(
        self, inputs: int, width: int, count: int, *, orthogonal: bool, init: Initialiser
    ) -> None:
        shape = (width, count * width)
        self.input_kernel = init.torch_uniform((inputs, count * width), width)
        self.hidden_kernel = (
            _orthogonal(init.seed(), shape) if orthogonal else init.torch_uniform(shape, width)
        )
        self.input_bias = init.torch_uniform(shape[1:], width)
        self.hidden_bias = init.torch_uniform(shape[1:], width)


class LSTM(nnx.Module):
    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        orthogonal: bool = False,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        self.width, self.directions = width, 1 + bidirectional
        self.dropout, self.dtype, self.outputs = dropout, dtype, self.directions * width
        gates = partial(Gates, width=width, count=4, orthogonal=orthogonal, init=init)
        self.layers = nnx.List(
            nnx.List(gates(self.outputs if layer else inputs) for _ in range(self.directions))
            for layer in range(layers)
        )

    def __call__(
        self,
        x: Float[Array, "batch time inputs"],
        lengths: Int[Array, " batch"],
        *,
        seed: Seed | None = None,
    ) -> Float[Array, "batch time outputs"]:
        """The forward direction's outputs, then the backward one's; zeros past a row's length.

        `seed` turns on the dropout between layers.
        """
        real = length_mask(lengths, x.shape[1]).T[..., None]
        x = jnp.where(real, x.swapaxes(0, 1), 0)
        for index, layer in enumerate(self.layers):
            if index:
                x = dropout(x, self.dropout, fold(seed, index))
            x = self._layer(layer, x, real)
        return x.swapaxes(0, 1)

    def initial_state(self, *batch: int) -> tuple[LSTMState, ...]:
        zeros = jnp.zeros((*batch, self.width))
        return (LSTMState(zeros, zeros),) * len(self.layers)

    def step(
        self, x: Float[Array, "*batch inputs"], state: tuple[LSTMState, ...]
    ) -> tuple[Float[Array, "*batch width"], tuple[LSTMState, ...]]:
        """One time step of a unidirectional LSTM, without dropout."""
        after = []
        for [gates], (hidden, cell) in zip(self.layers, state, strict=True):
            total = project(x, gates.input_kernel[...], self.dtype) + _bias(gates)
            total += project(hidden, gates.hidden_kernel[...], self.dtype)
            after.append(advance(activate(total), cell))
            x = after[-1].hidden
        return x, tuple(after)

    def _layer(self, layer: nnx.List, x: Array, real: Array) -> Float[Array, "time batch outputs"]:
        ways = list(zip(layer, [slice(None), slice(None, None, -1)], strict=False))
        hidden = recur(
            [project(x[order], gates.input_kernel[...], self.dtype) for gates, order in ways],
            [gates.hidden_kernel[...] for gates in layer],
            jnp.stack([_bias(gates) for gates in layer])[:, None],
            jnp.stack([real[order] for _, order in ways], axis=1),
            self.dtype,
        )
        return jnp.concatenate([hidden[order, way] for way, (_, order) in enumerate(ways)], axis=-1)


class GRUCell(Gates):
    """Its caller makes the two products, and so can take what it knows early out of a loop."""

    def __init__(self, inputs: int, width: int, *, orthogonal: bool, init: Initialiser) -> None:
        super().__init__(inputs, width, 3, orthogonal=orthogonal, init=init)

    def __call__(
        self,
        from_input: Float[Array, "*batch 3*width"],
        from_hidden: Float[Array, "*batch 3*width"],
        hidden: Float[Array, "*batch width"],
    ) -> Float[Array, "*batch width"]:
        """The next hidden state, given the products with `input_kernel` and `hidden_kernel`."""
        reset, keep, new = jnp.split(from_input + self.input_bias[...], 3, axis=-1)
        old = jnp.split(from_hidden + self.hidden_bias[...], 3, axis=-1)
        new = jnp.tanh(new + jax.nn.sigmoid(reset + old[0]) * old[2])
        return new + jax.nn.sigmoid(keep + old[1]) * (hidden - new)


def _orthogonal(seed: Seed, shape: tuple[int, int]) -> nnx.Param:
    q, r = jnp.linalg.qr(random_normal(seed, shape[::-1]))
    return nnx.Param((q * jnp.sign(jnp.diagonal(r))).T)


def _bias(gates: Gates) -> Array:
    return gates.input_bias[...] + gates.hidden_bias[...]
