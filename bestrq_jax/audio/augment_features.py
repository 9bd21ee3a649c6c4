"""Augmentations of one row's features along their first axis, on the device.

Each reads only the first `length` steps. What it returns past them is the caller's to clear.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Grid = Float[Array, "steps other"]
Whole = Int[Array, ""]

# The parameter of Keys's cubic kernel, as in PyTorch's bicubic resizing.
_SHARPNESS = -0.75


def shift(grid: Grid, length: Whole, by: Whole) -> Grid:
    """Circular within `length`."""
    return grid[(jnp.arange(len(grid)) - by) % jnp.maximum(length, 1)]


def warp(grid: Grid, length: Whole, window: Whole, place: Whole, by: Whole) -> Grid:
    """Moves a pivot by `by` steps, and resizes both sides to fit, with their ends in place.

    `place`, modulo the choices, puts the pivot `window` or more from either end. A row with no
    such place stays as it is.
    """
    choices = length - 2 * window
    pivot = window + place % jnp.maximum(choices, 1)
    moved, steps = pivot + by, jnp.arange(len(grid))
    before = steps < moved
    first, last = jnp.where(before, 0, pivot), jnp.where(before, pivot, length) - 1
    new_first, new_last = jnp.where(before, 0, moved), jnp.where(before, moved, length) - 1
    source = (steps - new_first) * ((last - first) / jnp.maximum(new_last - new_first, 1))
    below = jnp.floor(source).astype(jnp.int32)
    warped = sum(
        _cubic(source - below - tap)[:, None] * grid[jnp.clip(first + below + tap, first, last)]
        for tap in (-1, 0, 1, 2)
    )
    return jnp.where(choices > 0, warped, grid).astype(grid.dtype)


def across(operation: Callable[..., Grid]) -> Callable[..., Grid]:
    """The same operation along the second axis, which has no padding."""
    return lambda grid, length, *draws: operation(grid.T, grid.shape[1], *draws).T


def _cubic(distance: Float[Array, " steps"]) -> Float[Array, " steps"]:
    x = jnp.abs(distance)
    near = (x - 1) * ((_SHARPNESS + 2) * x**2 - x - 1)
    return jnp.where(x <= 1, near, _SHARPNESS * (x - 1) * (x - 2) ** 2)
