"""An LSTM layer's loop over time, with a backward pass whose weight gradient is one product."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from bestrq_jax.models.deferred import times_transposed
from bestrq_jax.models.primitives import matmul, project

_WIDE, _FEW_ROWS = 768, 32
"""So wide a kernel takes a CPU longer to read than to multiply by so few rows."""


class LSTMState(NamedTuple):
    """One layer's."""

    hidden: Float[Array, "*batch width"]
    cell: Float[Array, "*batch width"]


def _scale(gates: Array) -> np.ndarray:
    return np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), gates.shape[-1] // 4)


def activate(total: Array) -> Array:
    # A sigmoid is a scaled tanh, so one pass serves all four gates.
    scale = _scale(total)
    return scale * jnp.tanh(scale * total) + (1 - scale)


def advance(gates: Array, cell: Array) -> LSTMState:
    write, keep, new, show = jnp.split(gates, 4, axis=-1)
    cell = keep * cell + write * new
    return LSTMState(show * jnp.tanh(cell), cell)


def recur(
    driven: list[Float[Array, "time batch 4*width"]],
    kernels: list[Float[Array, "width 4*width"]],
    bias: Float[Array, "ways 1 4*width"],
    real: Bool[Array, "time ways batch 1"],
    dtype: DTypeLike,
) -> Float[Array, "time ways batch width"]:
    """Each direction's hidden states. The backward one's arrays are all reversed in time."""

    def together() -> Array:
        return _loop(driven, kernels, bias, real, False, dtype)

    def in_turn() -> Array:
        # One kernel at a time has a chance of staying in the cache.
        ways = [slice(way, way + 1) for way in range(len(kernels))]
        each = [_loop(driven[w], kernels[w], bias[w], real[:, w], True, dtype) for w in ways]
        return jnp.concatenate(each, axis=1)

    if len(kernels[0]) < _WIDE or real.shape[2] > _FEW_ROWS:
        return together()
    return lax.platform_dependent(cpu=in_turn, default=together)


def _times(kernels: list[Array], on_left: bool, dtype: DTypeLike) -> Callable[[Array], Array]:
    """Lays the kernels out once, for the products of all the steps."""
    stacked = jnp.stack([kernel.T if on_left else kernel for kernel in kernels]).astype(dtype)
    return lambda x: (times_transposed if on_left else matmul)(x, stacked, dtype)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _loop(
    driven: list, kernels: list, bias: Array, real: Array, on_left: bool, dtype: DTypeLike
) -> Array:
    return _loop_forward(driven, kernels, bias, real, on_left, dtype)[0]


def _loop_forward(
    driven: list, kernels: list, bias: Array, real: Array, on_left: bool, dtype: DTypeLike
) -> tuple[Array, tuple]:
    times_kernel = _times(kernels, on_left, dtype)

    def step(before: LSTMState, x: tuple[list[Array], Array]) -> tuple[LSTMState, tuple]:
        total = jnp.stack(x[0]) + bias + times_kernel(before.hidden)
        # Shut gates keep the state at zero through padding, which the backward way meets first.
        gates = jnp.where(x[1], activate(total), 0)
        after = advance(gates, before.cell)
        return after, (after.hidden, (gates, before.cell, jnp.tanh(after.cell)))

    zeros = jnp.zeros((*real.shape[1:3], len(kernels[0])))
    _, (hidden, steps) = lax.scan(step, LSTMState(zeros, zeros), (driven, real))
    return hidden, (kernels, hidden, steps)


def _loop_backward(on_left: bool, dtype: DTypeLike, saved: tuple, g: Array) -> tuple:
    kernels, hidden, steps = saved
    through_kernel = _times([kernel.T for kernel in kernels], on_left, dtype)

    def step(later: LSTMState, x: tuple[Array, ...]) -> tuple[LSTMState, list[Array]]:
        of_hidden, (gates, cell, squashed) = later.hidden + x[0], x[1:]
        write, keep, new, show = jnp.split(gates, 4, axis=-1)
        of_cell = later.cell + of_hidden * show * (1 - jnp.square(squashed))
        of_gates = [of_cell * new, of_cell * cell, of_cell * write, of_hidden * squashed]
        slope = (1 - gates) * (gates + (2 * _scale(gates) - 1))
        of_total = jnp.concatenate(of_gates, axis=-1) * slope
        return LSTMState(through_kernel(of_total), of_cell * keep), list(of_total)

    def of_kernel(way: int) -> Array:
        # One large product, where autodiff would add a whole kernel's gradient at every step.
        before = jnp.pad(hidden[:-1, way], ((1, 0), (0, 0), (0, 0)))
        _, pull = jax.vjp(lambda kernel: project(before, kernel, dtype), kernels[way])
        return pull(of_driven[way])[0]

    zeros = jnp.zeros(g.shape[1:])
    _, of_driven = lax.scan(step, LSTMState(zeros, zeros), (g, *steps), reverse=True)
    of_bias = jnp.stack([total.sum((0, 1)) for total in of_driven])[:, None]
    return of_driven, [of_kernel(way) for way in range(len(kernels))], of_bias, None


_loop.defvjp(_loop_forward, _loop_backward)
