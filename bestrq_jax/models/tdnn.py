"""Convolutions over time as products, with each row reflected at its own ends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.primitives import project


def convolve(
    x: Float[Array, "batch time inputs"],
    frames: Int[Array, " batch"],
    kernel: Float[Array, "taps inputs outputs"],
    dilation: int,
    dtype: DTypeLike,
) -> Float[Array, "batch time outputs"]:
    """Past a row's `frames` the result is finite but meaningless, and must get no gradient."""
    taps, _, outputs = kernel.shape
    if taps > 1:
        x = _patches(x, frames, tuple(dilation * (tap - taps // 2) for tap in range(taps)))
    return project(x, kernel.reshape(-1, outputs), dtype)


def _reflected(index: Int[Array, "..."], frames: Int[Array, "..."]) -> Int[Array, "..."]:
    """A row too short to reflect repeats its first frame."""
    index = jnp.abs(index)
    return jnp.maximum(jnp.minimum(index, 2 * frames - 2 - index), 0)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _patches(
    x: Float[Array, "batch time inputs"], frames: Int[Array, " batch"], offsets: tuple[int, ...]
) -> Float[Array, "batch time taps*inputs"]:
    batch, time, inputs = x.shape
    read = _reflected(jnp.arange(time)[:, None] + np.array(offsets), frames[:, None, None])
    read += time * jnp.arange(batch)[:, None, None]
    rows = x.reshape(-1, inputs).at[read.ravel()].get(mode="promise_in_bounds")
    return rows.reshape(batch, time, -1)


def _patches_forward(x: Array, frames: Array, offsets: tuple[int, ...]) -> tuple[Array, Array]:
    return _patches(x, frames, offsets), frames


def _patches_backward(offsets: tuple[int, ...], frames: Array, g: Array) -> tuple[Array, None]:
    """Shifted sums, where the gather's own gradient would scatter every frame."""
    batch, time, _ = g.shape
    reach, rows = offsets[-1], jnp.arange(batch)[:, None]
    taps = zip(jnp.split(g, len(offsets), axis=-1), offsets, strict=True)
    wide = sum(jnp.pad(tap, ((0, 0), (reach + by, reach - by), (0, 0))) for tap, by in taps)
    margin, ends = jnp.arange(reach), frames[:, None]
    outside = jnp.concatenate([jnp.tile(margin - reach, (batch, 1)), ends + margin], axis=1)
    inside = jnp.where(length_mask(frames, time)[..., None], wide[:, reach:-reach], 0)
    return inside.at[rows, _reflected(outside, ends)].add(wide[rows, outside + reach]), None


_patches.defvjp(_patches_forward, _patches_backward)
