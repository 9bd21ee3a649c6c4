"""A scan whose kernels get their gradients from one large product each, after the loop.

Autodiff would read and write a whole kernel's gradient at every step, for a few rows' worth.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from bestrq_jax.models.primitives import matmul

Product = Callable[[str, Array], Array]
"""Multiplies by the kernel of that name, whose leading axes, if any, are the operand's."""

Taps = tuple[Array, Array]
"""Never read. Their cotangents carry a product's operand and its result's cotangent."""


def products(kernels: Mapping[str, Array], dtype: DTypeLike) -> Product:
    """For a step that is run outside `scan`."""
    return lambda name, x: _multiply(x, kernels[name], dtype)


def scan(
    step: Callable[[Product, Any, Any], tuple[Any, Any]],
    kernels: Mapping[str, Array],
    carry: Any,
    xs: Any,
    dtype: DTypeLike,
) -> tuple[Any, Any]:
    """`lax.scan` of `step(product, carry, x)`, which may use each kernel once."""
    steps, shapes = len(jax.tree.leaves(xs)[0]), dict[str, tuple[int, ...]]()
    fixed = {name: lax.stop_gradient(kernel).astype(dtype) for name, kernel in kernels.items()}

    def record(name: str, x: Array) -> Array:
        assert name not in shapes
        shapes[name] = (steps, *x.shape)
        return _multiply(x, fixed[name], dtype)

    def tapped_step(carry: Any, inputs: tuple[Any, dict[str, Taps]]) -> tuple[Any, Any]:
        x, taps = inputs
        return step(lambda name, a: _tapped(a, fixed[name], taps[name], dtype), carry, x)

    jax.eval_shape(lambda: step(record, carry, jax.tree.map(lambda x: x[0], xs)))
    taps = {name: _taps(kernels[name], shape, dtype) for name, shape in shapes.items()}
    return lax.scan(tapped_step, carry, (xs, taps))


def times_transposed(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """`x @ kernel.mT` for a few rows, without the copy that a CPU makes of a right operand."""
    # The barriers keep XLA from moving the kernel back to the right.
    return lax.optimization_barrier(matmul(kernel, lax.optimization_barrier(x.mT), dtype)).mT


def _multiply(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    *batch, inputs, outputs = kernel.shape
    rows = math.prod(x.shape[len(batch) : -1])
    return matmul(x.reshape(*batch, rows, inputs), kernel, dtype).reshape(*x.shape[:-1], outputs)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _tapped(x: Array, kernel: Array, taps: Taps, dtype: DTypeLike) -> Array:
    return _multiply(x, kernel, dtype)


def _tapped_forward(x: Array, kernel: Array, taps: Taps, dtype: DTypeLike) -> tuple[Array, tuple]:
    return _multiply(x, kernel, dtype), (x, kernel)


def _tapped_backward(dtype: DTypeLike, saved: tuple, g: Array) -> tuple[Array, None, Taps]:
    x, kernel = saved
    of_x = times_transposed(g.reshape(*kernel.shape[:-2], -1, g.shape[-1]), kernel, dtype)
    return of_x.reshape(x.shape), None, (x, g)


_tapped.defvjp(_tapped_forward, _tapped_backward)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _taps(kernel: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Taps:
    return _taps_forward(kernel, shape, dtype)[0]


def _taps_forward(kernel: Array, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Taps, Array]:
    return (jnp.zeros(shape), jnp.zeros((*shape[:-1], kernel.shape[-1]))), kernel


def _taps_backward(shape: tuple[int, ...], dtype: DTypeLike, kernel: Array, taps: Taps) -> tuple:
    x, g = (jnp.moveaxis(stacked, 0, kernel.ndim - 2) for stacked in taps)
    return jax.vjp(lambda kernel: _multiply(x, kernel, dtype), kernel)[1](g)


_taps.defvjp(_taps_forward, _taps_backward)
