"""The LSTM and the GRU cell, with PyTorch's gates, both of its biases and its first weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.hashing import Seed, dropout, fold, random_normal
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import matmul, project


class LSTMState(NamedTuple):
    """One layer's."""

    hidden: Float[Array, "*batch width"]
    cell: Float[Array, "*batch width"]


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
            after.append(_advance(_activate(total), cell))
            x = after[-1].hidden
        return x, tuple(after)

    def _layer(self, layer: nnx.List, x: Array, real: Array) -> Float[Array, "time batch outputs"]:
        def each_way(values: Array) -> Array:
            return jnp.stack([values, values[::-1]][: self.directions])

        inputs = each_way(x).reshape(self.directions, -1, x.shape[-1])
        driven = matmul(inputs, jnp.stack([way.input_kernel[...] for way in layer]), self.dtype)
        hidden = _recur(
            driven.reshape(self.directions, *x.shape[:2], -1),
            jnp.stack([way.hidden_kernel[...] for way in layer]),
            jnp.stack([_bias(way) for way in layer]),
            each_way(real),
            self.dtype,
        )
        return jnp.concatenate([hidden[0], *hidden[1:, ::-1]], axis=-1)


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


def _scale(gates: Array) -> np.ndarray:
    return np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), gates.shape[-1] // 4)


def _activate(total: Array) -> Array:
    # A sigmoid is a scaled tanh, so one pass serves all four gates.
    scale = _scale(total)
    return scale * jnp.tanh(scale * total) + (1 - scale)


def _advance(gates: Array, cell: Array) -> LSTMState:
    write, keep, new, show = jnp.split(gates, 4, axis=-1)
    cell = keep * cell + write * new
    return LSTMState(show * jnp.tanh(cell), cell)


_at = partial(lax.dynamic_index_in_dim, axis=1, keepdims=False)
_put = partial(lax.dynamic_update_index_in_dim, axis=1)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _recur(
    driven: Float[Array, "ways time batch 4*width"],
    kernel: Float[Array, "ways width 4*width"],
    bias: Float[Array, "ways 4*width"],
    real: Bool[Array, "ways time batch 1"],
    dtype: DTypeLike,
) -> Float[Array, "ways time batch width"]:
    return _recur_forward(driven, kernel, bias, real, dtype)[0]


def _recur_forward(
    driven: Array, kernel: Array, bias: Array, real: Array, dtype: DTypeLike
) -> tuple[Array, tuple]:
    ways, time, batch, _ = driven.shape
    kernel = kernel.astype(dtype)

    def step(t: Array, carry: tuple) -> tuple:
        state, gates, states = carry
        total = _at(driven, t) + bias[:, None] + matmul(state.hidden, kernel, dtype)
        # Shut gates keep the state at zero through padding, which the backward way meets first.
        now = jnp.where(_at(real, t), _activate(total), 0)
        state = _advance(now, state.cell)
        states = jax.tree.map(lambda old, new: _put(old, new, t + 1), states, state)
        return state, _put(gates, now, t), states

    zeros = jnp.zeros((ways, time + 1, batch, kernel.shape[1]))
    start = LSTMState(zeros[:, 0], zeros[:, 0]), jnp.zeros_like(driven), LSTMState(zeros, zeros)
    _, gates, states = lax.fori_loop(0, time, step, start)
    return states.hidden[:, 1:], (kernel, gates, states)


def _recur_backward(dtype: DTypeLike, saved: tuple, g: Array) -> tuple[Array, Array, Array, None]:
    kernel, gates, states = saved
    ways, time, batch, width = g.shape
    transposed, scale = kernel.mT, _scale(gates)

    def step(done: Array, carry: tuple) -> tuple:
        later, totals = carry
        t = time - 1 - done
        now = _at(gates, t)
        write, keep, new, show = jnp.split(now, 4, axis=-1)
        squashed, hidden = jnp.tanh(_at(states.cell, t + 1)), later.hidden + _at(g, t)
        cell = later.cell + hidden * show * (1 - jnp.square(squashed))
        parts = [cell * new, cell * _at(states.cell, t), cell * write, hidden * squashed]
        total = jnp.concatenate(parts, axis=-1) * (1 - now) * (now + (2 * scale - 1))
        return LSTMState(matmul(total, transposed, dtype), cell * keep), _put(totals, total, t)

    zeros = jnp.zeros((ways, batch, width))
    _, totals = lax.fori_loop(0, time, step, (LSTMState(zeros, zeros), jnp.zeros_like(gates)))
    # One large product, where autodiff would add a whole kernel's gradient at every step.
    before = states.hidden[:, :-1].reshape(ways, -1, width)
    _, pull = jax.vjp(lambda kernel: matmul(before, kernel, dtype), kernel.astype(g.dtype))
    return totals, *pull(totals.reshape(ways, time * batch, -1)), totals.sum((1, 2)), None


_recur.defvjp(_recur_forward, _recur_backward)
