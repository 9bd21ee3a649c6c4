"""`attention.attend` as Pallas kernels for a GPU, with the same dropout draws.

The forward kernel never writes the attention weights. The backward one computes them again a tile
at a time, and writes the gradient of the scores, which the position term needs in any case. On a
CPU both are interpreted, which only tests have a use for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array

from bestrq_jax.models.attention import HIDDEN
from bestrq_jax.models.hashing import Seed, bits_at, hits
from bestrq_jax.models.layers import KEPT
from bestrq_jax.models.primitives import product

_TILE = 64


class _Fixed(NamedTuple):
    rate: float
    dtype: DTypeLike
    queries: int
    keys: int
    """The last two are counts before padding, which place an element's draw."""


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    visible: Array,
    seed: Seed | None,
    rate: float,
    dtype: DTypeLike,
) -> Array:
    """A query that sees nothing gets a finite result that means nothing, as it does unfused."""
    (heads, batch, time, size), count = queries.shape, keys.shape[2]
    fixed = _Fixed(0 if seed is None else rate, dtype, time, count)

    def padded(x: Array, columns: int, fill: float = 0) -> Array:
        edges = (0, 0), (0, 0), (0, -x.shape[2] % _TILE), (0, columns - x.shape[3])
        return jnp.pad(x, edges, constant_values=fill).reshape(len(x) * batch, -1, columns)

    # Triton's blocks have sides that are powers of two, and its products need 16.
    q, k, v = (padded(x, max(16, pl.next_power_of_2(size))) for x in (queries, keys, values))
    # Without a position term, the heads share one array of the mask.
    bias = jnp.where(visible, jnp.zeros((1, batch, time, count)) if bias is None else bias, HIDDEN)
    seeds = jnp.full(1, 0 if seed is None else seed, jnp.uint32)
    mixed = _attend(q, k, v, padded(bias, k.shape[1], HIDDEN), seeds, fixed)
    return mixed.reshape(heads, batch, *mixed.shape[1:])[:, :, :time, :size]


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Array, k: Array, v: Array, bias: Array, seeds: Array, fixed: _Fixed) -> Array:
    return _forward(q, k, v, bias, seeds, fixed)[0]


def _forward(
    q: Array, k: Array, v: Array, bias: Array, seeds: Array, fixed: _Fixed
) -> tuple[Array, tuple]:
    q, k, v = (x.astype(fixed.dtype) for x in (q, k, v))
    (rows, time, size), count = q.shape, k.shape[1]
    by_query = pl.BlockSpec((None, _TILE, size), lambda row, i: (row, i, 0))
    whole = pl.BlockSpec((None, count, size), lambda row, i: (row, 0, 0))
    of_bias = pl.BlockSpec((None, _TILE, count), lambda row, i: (row % len(bias), i, 0))
    call = _kernel(
        partial(_forward_kernel, fixed),
        grid=(rows, time // _TILE),
        in_specs=[by_query, whole, whole, of_bias, pl.BlockSpec()],
        out_specs=[by_query, pl.BlockSpec((None, _TILE), lambda row, i: (row, i))],
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (q.shape, q.shape[:2])],
    )
    mixed, log_total = checkpoint_name(call(q, k, v, bias, seeds), KEPT)
    return mixed, (q, k, v, bias, seeds, mixed, log_total)


def _forward_kernel(
    fixed: _Fixed, q: Any, k: Any, v: Any, bias: Any, seeds: Any, mixed: Any, log_total: Any
) -> None:
    row, i, queries = pl.program_id(0), pl.program_id(1), q[...]

    def add_tile(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (result, peak, total), span = carry, pl.ds(j * _TILE, _TILE)
        scores = product(queries, k[span, :].T) + bias[:, span]
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, fading = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        kept = _dropout(weights, seeds, row, i, j, fixed).astype(fixed.dtype)
        result = result * fading[:, None] + product(kept, v[span, :])
        return result, new_peak, total * fading + weights.sum(1)

    start = jnp.zeros(q.shape), jnp.full(_TILE, HIDDEN, jnp.float32), jnp.zeros(_TILE)
    result, peak, total = lax.fori_loop(0, k.shape[0] // _TILE, add_tile, start)
    mixed[...], log_total[...] = result / total[:, None], peak + jnp.log(total)


def _backward(fixed: _Fixed, saved: tuple, g: Array) -> tuple:
    q, k, v, bias, seeds, mixed, log_total = saved
    (rows, time, size), count = q.shape, k.shape[1]
    by_query = pl.BlockSpec((None, _TILE, size), lambda row, i, j: (row, i, 0))
    by_key = pl.BlockSpec((None, _TILE, size), lambda row, i, j: (row, j, 0))
    column = pl.BlockSpec((None, _TILE), lambda row, i, j: (row, i))
    tile = pl.BlockSpec((None, _TILE, _TILE), lambda row, i, j: (row, i, j))
    of_bias = pl.BlockSpec((None, _TILE, _TILE), lambda row, i, j: (row % len(bias), i, j))
    call = _kernel(
        partial(_backward_kernel, fixed),
        grid=(rows, time // _TILE, count // _TILE),
        in_specs=[by_query, by_key, by_key, of_bias, pl.BlockSpec(), by_query, column, column],
        out_specs=[tile, tile],
        out_shape=[jax.ShapeDtypeStruct((rows, time, count), fixed.dtype)] * 2,
    )
    along, g = (g * mixed).sum(-1), g.astype(fixed.dtype)
    weights, of_scores = call(q, k, v, bias, seeds, g, log_total, along)
    summed = of_scores.reshape(-1, *bias.shape).sum(0, dtype=jnp.float32)
    return product(of_scores, k), product(of_scores.mT, q), product(weights.mT, g), summed, None


def _backward_kernel(fixed: _Fixed, *refs: Any) -> None:
    q, k, v, bias, seeds, g, log_total, along, kept, of_scores = refs
    row, i, j = map(pl.program_id, range(3))
    weights = jnp.exp(product(q[...], k[...].T) + bias[...] - log_total[...][:, None])
    dropped = _dropout(weights, seeds, row, i, j, fixed)
    gradient = dropped * product(g[...], v[...].T) - weights * along[...][:, None]
    kept[...], of_scores[...] = dropped.astype(fixed.dtype), gradient.astype(fixed.dtype)


_attend.defvjp(_forward, _backward)


def _dropout(tile: Array, seeds: Any, row: Array, i: Array, j: Array, fixed: _Fixed) -> Array:
    if not fixed.rate:
        return tile
    query, key = (lax.broadcasted_iota(jnp.int32, tile.shape, axis) for axis in range(2))
    index = (row * fixed.queries + i * _TILE + query) * fixed.keys + j * _TILE + key
    lost = hits(bits_at(seeds[0], index.astype(jnp.uint32)), fixed.rate)
    return jnp.where(lost, 0.0, tile * (1 / (1 - fixed.rate)))


def _kernel(body: Callable[..., None], **layout: Any) -> Callable[..., Any]:
    options = triton.CompilerParams(num_warps=4, num_stages=2)
    compiled = pl.pallas_call(body, **layout, compiler_params=options)
    interpreted = pl.pallas_call(body, **layout, interpret=True)
    return partial(lax.platform_dependent, cpu=interpreted, default=compiled)
