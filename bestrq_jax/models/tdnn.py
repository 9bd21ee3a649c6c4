"""Convolutions over time as products, with each row reflected at its own ends.

On a CPU, wide ones of three taps use Winograd's F(4, 3), which takes half the multiplications.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.models.convolution import evaluation_matrix
from bestrq_jax.models.primitives import project

_TILE, _TAPS = 4, 3
_PATCH = _TILE + _TAPS - 1
_WIDE = 128
"""With fewer channels, the transforms cost what they save."""
_OF_PATCH, _OF_KERNEL = np.linalg.inv(evaluation_matrix(_PATCH)).T, evaluation_matrix(_TAPS)
_TO_TILE = evaluation_matrix(_TILE).T


Convolve = Callable[
    [Float[Array, "batch time inputs"], Int[Array, " batch"]], Float[Array, "batch time outputs"]
]
"""Takes each row's count of frames. Past it, the result is finite but meaningless."""


def convolution(
    kernel: Float[Array, "taps inputs outputs"], dilation: int, dtype: DTypeLike, *, on_cpu: bool
) -> Convolve:
    # The transforms would magnify the rounding of 16 bits.
    if on_cpu and len(kernel) == _TAPS and min(kernel.shape[1:]) >= _WIDE and dtype == jnp.float32:
        return partial(_winograd, kernels=_mix(_OF_KERNEL, jnp.unstack(kernel)), dilation=dilation)
    return partial(_direct, kernel=kernel, dilation=dilation, dtype=dtype)


def _framed(
    x: Array, frames: Array, reach: int, length: int
) -> Float[Array, "batch length inputs"]:
    """`reach` reflected frames on either side of each row. A row too short repeats its first."""
    rows, margin, ends = jnp.arange(len(x))[:, None], jnp.arange(reach), frames[:, None]
    outside = jnp.concatenate([jnp.tile(margin - reach, (len(x), 1)), ends + margin], axis=1)
    inside = jnp.maximum(jnp.minimum(abs(outside), 2 * ends - 2 - abs(outside)), 0)
    wide = jnp.pad(x, ((0, 0), (reach, length - reach - x.shape[1]), (0, 0)))
    # Only the margins are gathered, as a CPU does that slowly.
    return wide.at[rows, outside + reach].set(wide[rows, inside + reach], unique_indices=True)


def _direct(x: Array, frames: Array, kernel: Array, dilation: int, dtype: DTypeLike) -> Array:
    time, (taps, _, outputs) = x.shape[1], kernel.shape
    if taps == 1:
        return _project(x, kernel[0], dtype)
    reach = dilation * (taps // 2)
    x = _framed(x, frames, reach, time + 2 * reach)
    patches = [x[:, dilation * tap :][:, :time] for tap in range(taps)]
    return _project(jnp.concatenate(patches, axis=-1), kernel.reshape(-1, outputs), dtype)


def _winograd(x: Array, frames: Array, kernels: list[Array], dilation: int) -> Array:
    """A tile's frames lie `dilation` apart, so that many tiles are interleaved."""
    (batch, time, inputs), span = x.shape, _TILE * dilation
    spans = -(-time // span)
    x = _framed(x, frames, dilation, (spans + 1) * span).reshape(batch, spans + 1, -1)
    phases = jnp.split(x, _TILE, axis=-1)
    patch = [phases[at % _TILE][:, at // _TILE :][:, :spans] for at in range(_PATCH)]
    products = [
        _project(values.reshape(-1, inputs), weights, jnp.float32).reshape(batch, spans, -1)
        for values, weights in zip(_mix(_OF_PATCH, patch), kernels, strict=True)
    ]
    tiles = jnp.concatenate(_mix(_TO_TILE, products), axis=-1)
    return tiles.reshape(batch, spans * span, -1)[:, :time]


def _mix(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    """`matrix @ parts`, written out so that it fuses and skips the zeros."""
    terms = (
        [float(weight) * parts[at] for at, weight in enumerate(row) if abs(weight) > 1e-9]
        for row in matrix
    )
    return [sum(rest, first) for first, *rest in terms]


def _project(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    if dtype != jnp.float32:
        return project(x, kernel, dtype)
    # In fp32, the copy that `project` makes for the kernel's gradient costs more than it saves.
    flat = jnp.matmul(x.reshape(-1, x.shape[-1]), kernel, precision="highest")
    return flat.reshape(*x.shape[:-1], -1)
