"""A 3 x 3 convolution over time and frequency, with each row reflected at its own ends.

On a CPU, wide ones use Winograd's F(4 x 4, 3 x 3), which takes a quarter of the multiplications.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.models.primitives import matmul, project

TILE = 4
_PATCH = TILE + 2
_WIDE = 32
"""With fewer output channels, the transforms cost what they save."""
_TILES_AT_ONCE = 96
"""Enough for a fast product, and few enough to stay in the cache."""


def evaluation_matrix(terms: int) -> np.ndarray:
    """A polynomial's values at five points and at infinity."""
    # These round less than the textbook's 0, 1 and 2.
    finite = np.vander([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


_OF_PATCH, _OF_KERNEL, _TO_TILE = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        np.linalg.inv(evaluation_matrix(_PATCH)).T,
        evaluation_matrix(3),
        evaluation_matrix(TILE).T,
    )
)


def convolve(
    x: Float[Array, "batch time freq inputs"],
    kernel: Float[Array, "3 3 inputs outputs"],
    frames: Int[Array, " batch"],
    dtype: DTypeLike,
) -> Float[Array, "batch time freq outputs"]:
    """`time` is a multiple of `TILE`, and each row has at least two `frames`."""
    direct = partial(_direct, dtype=dtype)
    if x.shape[-1] == 1:
        return _of_one_channel(x, kernel, frames, dtype)
    if kernel.shape[-1] < _WIDE:
        return direct(x, kernel, frames)
    return lax.platform_dependent(x, kernel, frames, cpu=_winograd, default=direct)


def _framed(x: Array, frames: Array) -> Float[Array, "batch time+2 freq+2 inputs"]:
    rows, times = jnp.arange(len(x))[:, None], jnp.arange(-1, x.shape[1] + 1)
    x = x.at[rows, _reflected(times, frames[:, None])].get(mode="promise_in_bounds")
    return jnp.concatenate([x[:, :, 1:2], x, x[:, :, -2:-1]], axis=2)


def _reflected(index: Array, length: Array) -> Array:
    """Further out, the same frame is read again, so that padding never is."""
    return jnp.where(index < length, jnp.abs(index), length - 2)


def _direct(x: Array, kernel: Array, frames: Array, dtype: DTypeLike) -> Array:
    return lax.conv_general_dilated(
        _framed(x, frames).astype(dtype),
        kernel.astype(dtype),
        (1, 1),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest" if jnp.dtype(dtype) == jnp.float32 else None,
    ).astype(jnp.float32)


def _of_one_channel(x: Array, kernel: Array, frames: Array, dtype: DTypeLike) -> Array:
    (_, time, freq, _), x = x.shape, _framed(x, frames)
    patches = [x[:, t : t + time, f : f + freq] for t in range(3) for f in range(3)]
    return project(jnp.concatenate(patches, axis=-1), kernel.reshape(9, -1), dtype)


def _winograd(x: Array, kernel: Array, frames: Array) -> Array:
    """Always in fp32, as the transforms magnify rounding."""
    batch, time, freq, inputs = x.shape
    times = jnp.arange(0, time, TILE)[:, None] + jnp.arange(-1, TILE + 1)
    times = _reflected(times, frames[:, None, None]) + time * jnp.arange(batch)[:, None, None]
    times = times.reshape(-1, _PATCH)
    at_once = min(len(times), max(1, _TILES_AT_ONCE * TILE // freq))
    times = jnp.pad(times, ((0, -len(times) % at_once), (0, 0))).reshape(-1, at_once, _PATCH)
    kernel = _transform(_OF_KERNEL, kernel).reshape(_PATCH**2, inputs, -1)
    y = _chunks(x.reshape(-1, freq, inputs), kernel, times.mT)
    return y.reshape(-1, *y.shape[-2:])[: batch * time, :freq].reshape(batch, time, freq, -1)


def _transform(matrix: np.ndarray, x: Array) -> Array:
    return jnp.matmul(matrix, x.reshape(matrix.shape[1], -1))


def _patches(strips: Float[Array, "6 strips freq n"]) -> Float[Array, "6 6 strips across n"]:
    # Slices and concatenations, here and in `_tiles`: a CPU does not vectorise the gather or the
    # transpose of such short rows.
    *outer, freq, n = strips.shape
    across, flat = -(-freq // TILE), strips.reshape(*outer, -1)
    beyond = jnp.zeros((*outer, ((across + 1) * TILE - freq - 2) * n))
    framed = jnp.concatenate([flat[..., n : 2 * n], flat, flat[..., -2 * n : -n], beyond], axis=-1)
    bins = jnp.split(framed.reshape(*outer, across + 1, -1), TILE, axis=-1)
    return jnp.stack([*(x[:, :, :-1] for x in bins), *(x[:, :, 1:] for x in bins[:2])], axis=1)


def _tiles(
    strips: Float[Array, "6 strips freq inputs"], kernel: Float[Array, "36 inputs outputs"]
) -> Float[Array, "strips*4 across*4 outputs"]:
    _, count, _, inputs = strips.shape
    spectra = _transform(_OF_PATCH, _patches(strips)).reshape(_PATCH**2, -1, inputs)
    tiles = _transform(_TO_TILE, matmul(spectra, kernel, jnp.float32))
    tiles = tiles.reshape(TILE, TILE, count, -1, kernel.shape[-1])
    frames = jnp.concatenate(jnp.unstack(tiles, axis=1), axis=-1)
    return jnp.stack(jnp.unstack(frames), axis=1).reshape(count * TILE, -1, kernel.shape[-1])


@jax.custom_vjp
def _chunks(
    x: Float[Array, "frames freq inputs"], kernel: Array, times: Int[Array, "chunks 6 strips"]
) -> Float[Array, "chunks strips*4 across*4 outputs"]:
    return _chunks_forward(x, kernel, times)[0]


def _read(x: Array, times: Array) -> Array:
    frames = x.reshape(len(x), -1).at[times].get(mode="promise_in_bounds")
    return frames.reshape(*times.shape, *x.shape[1:])


def _chunks_forward(x: Array, kernel: Array, times: Array) -> tuple[Array, tuple]:
    return lax.map(lambda times: _tiles(_read(x, times), kernel), times), (x, kernel, times)


def _chunks_backward(saved: tuple, g: Array) -> tuple[Array, Array, None]:
    x, kernel, times = saved

    # Autodiff would clear and add a gradient of all of `x` for each chunk.
    def add(sums: tuple[Array, Array], chunk: tuple[Array, Array]) -> tuple[tuple, None]:
        of_strips, of_kernel = jax.vjp(_tiles, _read(x, chunk[0]), kernel)[1](chunk[1])
        of_x = sums[0].at[chunk[0]].add(of_strips, mode="promise_in_bounds")
        return (of_x, sums[1] + of_kernel), None

    (of_x, of_kernel), _ = lax.scan(add, (jnp.zeros_like(x), jnp.zeros_like(kernel)), (times, g))
    return of_x, of_kernel, None


_chunks.defvjp(_chunks_forward, _chunks_backward)
