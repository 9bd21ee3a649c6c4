"""Self-attention with Transformer-XL's terms over unsigned distances, or with rotary positions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from bestrq_jax.models.hashing import Seed, dropout
from bestrq_jax.models.layers import KEPT, Initialiser, Linear
from bestrq_jax.models.primitives import matmul

# Finite, so that a padded frame that sees nothing stays finite too.
HIDDEN = -1e30


class Memory(NamedTuple):
    """The frames before a stream's current chunk."""

    keys: Float[Array, "heads batch past size"]
    values: Float[Array, "heads batch past size"]


def frequencies(width: int) -> Float[np.ndarray, " width/2"]:
    return (10000 ** (-np.arange(0, width, 2) / width)).astype(np.float32)


def sinusoids(distances: int, width: int) -> Float[Array, "distances width"]:
    angles = jnp.arange(distances, dtype=jnp.float32)[:, None] * frequencies(width)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(distances, width)


class Attention(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        dropout: float,
        rotary: bool,
        fused: bool,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        size = width // heads
        self.heads, self.dropout, self.dtype = heads, dropout, dtype
        self.rotary, self.fused = rotary, fused
        self.qkv = Linear(width, 3 * width, bias=False, dtype=dtype, init=init)
        if not rotary:
            self.position = Linear(width, width, bias=False, dtype=dtype, init=init)
            self.content_bias = init.xavier_normal((heads, size), heads + size)
            self.position_bias = init.xavier_normal((heads, size), heads + size)
        self.output = Linear(width, width, dtype=dtype, init=init)

    def __call__(
        self,
        x: Float[Array, "batch query width"],
        distances: Float[Array, "key sinusoids"],
        visible: Bool[Array, "batch query key"],
        seed: Seed | None,
        memory: Memory | None,
    ) -> tuple[Float[Array, "batch query width"], Memory | None]:
        """The keys are `memory`, then `x`."""
        batch, time, width = x.shape
        # Heads lead, so that the position term is one product a head over the whole batch.
        qkv = self.qkv(x).reshape(batch, time, self.heads, 3, -1)
        queries, keys, values = jnp.unstack(qkv.transpose(3, 2, 0, 1, 4))
        if memory is not None:
            keys = jnp.concatenate([memory.keys, keys], axis=2)
            values = jnp.concatenate([memory.values, values], axis=2)
            memory = Memory(keys[:, :, time:], values[:, :, time:])

        if self.rotary:
            # Only differences of angles matter, so a stream counts from its memory's start.
            queries = rotate(queries, distances[-time:]) / math.sqrt(queries.shape[-1])
            keys, bias = rotate(keys, distances), None
        else:
            # The recipe scales by the model's width, not by a head's.
            queries, position = (
                (queries + each[...][:, None, None]) * (1 / math.sqrt(width))
                for each in (self.content_bias, self.position_bias)
            )
            bias = self._position_scores(position, distances)
        mix = attend
        if self.fused:
            from bestrq_jax.models.fused_attention import attend as mix
        mixed = mix(queries, keys, values, bias, visible, seed, self.dropout, self.dtype)
        mixed = checkpoint_name(mixed.transpose(1, 2, 0, 3).reshape(x.shape), KEPT)
        return self.output(mixed), memory

    def _position_scores(
        self, queries: Float[Array, "heads batch query size"], distances: Float[Array, "key width"]
    ) -> Float[Array, "heads batch query key"]:
        heads, batch, time, size = queries.shape
        keys = len(distances)
        by_distance = self.position(distances).reshape(keys, heads, size).transpose(1, 2, 0)
        scores = matmul(queries.reshape(heads, -1, size), by_distance, self.dtype)
        scores = scores.reshape(heads, batch, time, keys)
        return by_key_square(scores) if keys == time else by_key(scores)


def attend(
    queries: Float[Array, "heads batch query size"],
    keys: Float[Array, "heads batch key size"],
    values: Float[Array, "heads batch key size"],
    bias: Float[Array, "heads batch query key"] | None,
    visible: Bool[Array, "batch #query key"],
    seed: Seed | None,
    rate: float,
    dtype: DTypeLike,
) -> Float[Array, "heads batch query size"]:
    scores = matmul(queries, keys.mT, dtype)
    weights = _softmax(jnp.where(visible, scores if bias is None else scores + bias, HIDDEN))
    return matmul(dropout(weights, rate, seed), values, dtype)


def rotate(
    x: Float[Array, "... time size"], sinusoids: Float[Array, "time size"]
) -> Float[Array, "... time size"]:
    """Turns each element of the first half, with its partner in the second, by a frame's angle."""
    (first, second), sin, cos = jnp.split(x, 2, axis=-1), sinusoids[:, ::2], sinusoids[:, 1::2]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def by_key(scores: Float[Array, "... query distance"]) -> Float[Array, "... query key"]:
    """Gives each key the score of its distance from the query. Queries are the last keys."""
    time, keys = scores.shape[-2:]
    query = jnp.arange(time)[:, None]
    index = query * keys + jnp.abs(query + keys - time - jnp.arange(keys))
    return scores.reshape(*scores.shape[:-2], -1).at[..., index].get(mode="promise_in_bounds")


def _by_key_backward(_: None, g: Array) -> tuple[Array]:
    """Adds the two keys at each distance, where the gather's own gradient would scatter."""
    *batch, time, _keys = g.shape
    flat = jnp.pad(g.reshape(*batch, -1), [*[(0, 0)] * len(batch), (time, time)])

    def slid(start: int) -> Array:
        # Reading the rows one element long puts the diagonal in a column.
        return flat[..., start : start + time * (time + 1)].reshape(*batch, time, time + 1)

    query, distance = jnp.arange(time)[:, None], jnp.arange(time)
    ahead = jnp.where(query + distance < time, slid(time)[..., :time], 0)
    behind = jnp.where((distance > 0) & (distance <= query), slid(0)[..., :0:-1], 0)
    return (ahead + behind,)


by_key_square = jax.custom_vjp(by_key)
by_key_square.defvjp(lambda scores: (by_key(scores), None), _by_key_backward)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In terms of the result alone, so that the backward pass need not recompute the scores.
    weights, (tangent,) = checkpoint_name(_softmax(*primals), KEPT), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))
