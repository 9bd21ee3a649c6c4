"""The Conformer, for whole utterances, chunked training and streams alike."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.attention import Attention, Memory, sinusoids
from bestrq_jax.models.depthwise import depthwise_conv
from bestrq_jax.models.hashing import Seed, dropout, fold, random_bits
from bestrq_jax.models.layers import KEPT, Initialiser, LayerNorm, Linear
from bestrq_jax.models.primitives import gelu

UNLIMITED = 2**30
"""As a chunk size, full context; as a count of left chunks, all of them."""


class Chunks(NamedTuple):
    """Each row's chunking, in encoder frames. Traced, so that new sizes never recompile."""

    size: Int[Array, " batch"]
    left: Int[Array, " batch"]


class Context(NamedTuple):
    """What each frame may read; the same for all layers."""

    real: Bool[Array, "batch query"]
    visible: Bool[Array, "batch query key"]
    reach: Int[Array, "batch query"]


def offline_context(frames: Int[Array, " batch"], time: int, chunks: Chunks | None) -> Context:
    real = length_mask(frames, time)
    if chunks is None:
        return Context(real, real[:, None], jnp.full(real.shape, UNLIMITED))
    size = jnp.maximum(chunks.size, 1)[:, None]
    chunk, place = jnp.divmod(jnp.arange(time), size)
    behind = chunk[:, :, None] - chunk[:, None, :]
    in_view = (behind >= 0) & (behind <= chunks.left[:, None, None])
    return Context(real, in_view & real[:, None], size - 1 - place)


def stream_context(
    frames: Int[Array, " batch"], time: int, past: int, remembered: Int[Array, ""]
) -> Context:
    """One chunk, after a memory of `past` frames whose last `remembered` are real."""
    key = jnp.arange(-past, time)
    visible = (key >= -remembered) & (key < frames[:, None])
    real = length_mask(frames, time)
    return Context(real, visible[:, None], jnp.full(real.shape, UNLIMITED))


class LayerState(NamedTuple):
    attention: Memory
    convolution: Float[Array, "batch taps/2 width"]


class FeedForward(nnx.Module):
    def __init__(
        self, width: int, hidden: int, *, dropout: float, dtype: DTypeLike, init: Initialiser
    ) -> None:
        self.dropout = dropout
        self.norm = LayerNorm(width)
        self.expand = Linear(width, hidden, dtype=dtype, init=init)
        self.contract = Linear(hidden, width, dtype=dtype, init=init)

    def __call__(self, x: Array, seed: Seed | None) -> Array:
        hidden = dropout(gelu(self.expand(self.norm(x))), self.dropout, fold(seed, 0))
        return dropout(self.contract(hidden), self.dropout, fold(seed, 1))


class Convolution(nnx.Module):
    def __init__(
        self, width: int, taps: int, *, dropout: float, dtype: DTypeLike, init: Initialiser
    ) -> None:
        self.dropout = dropout
        self.norm = LayerNorm(width)
        self.expand = Linear(width, 2 * width, dtype=dtype, init=init)
        self.kernel = init.xavier_normal((taps, width), taps + taps * width)
        self.bias = init.torch_uniform((width,), taps)
        self.inner_norm = LayerNorm(width)
        self.output = Linear(width, width, dtype=dtype, init=init)

    def __call__(
        self, x: Array, context: Context, seed: Seed | None, before: Array | None
    ) -> tuple[Array, Array | None]:
        time, half = x.shape[1], len(self.kernel[...]) // 2
        # Zeroing the input is what keeps a batch's padding out of its last real frames.
        x = jnp.where(context.real[..., None], jax.nn.glu(self.expand(self.norm(x))), 0)
        if before is None:
            x = jnp.pad(x, ((0, 0), (half, half), (0, 0)))
        else:
            x = jnp.pad(jnp.concatenate([before, x], axis=1), ((0, 0), (0, half), (0, 0)))
            before = x[:, time : time + half]
        x = checkpoint_name(depthwise_conv(x, self.kernel[...], context.reach), KEPT)
        x = self.output(gelu(self.inner_norm(x + self.bias[...])))
        return dropout(x, self.dropout, seed), before


class ConformerLayer(nnx.Module):
    def __init__(
        self,
        *,
        width: int,
        heads: int,
        ffn: int,
        kernel: int,
        dropout: float,
        rotary: bool,
        fused: bool,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        self.first_ffn = FeedForward(width, ffn, dropout=dropout, dtype=dtype, init=init)
        self.attention_norm = LayerNorm(width)
        self.attention = Attention(
            width, heads, dropout=dropout, rotary=rotary, fused=fused, dtype=dtype, init=init
        )
        self.convolution = Convolution(width, kernel, dropout=dropout, dtype=dtype, init=init)
        self.second_ffn = FeedForward(width, ffn, dropout=dropout, dtype=dtype, init=init)
        self.norm = LayerNorm(width)

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        distances: Float[Array, "key width"],
        context: Context,
        seed: Seed | None,
        state: LayerState | None,
    ) -> tuple[Float[Array, "batch time width"], LayerState | None]:
        memory, before = state or (None, None)
        x += 0.5 * self.first_ffn(x, fold(seed, 0))
        attended, memory = self.attention(
            self.attention_norm(x), distances, context.visible, fold(seed, 1), memory
        )
        x += attended
        convolved, before = self.convolution(x, context, fold(seed, 2), before)
        x += convolved
        x = self.norm(x + 0.5 * self.second_ffn(x, fold(seed, 3)))
        return x, None if memory is None or before is None else LayerState(memory, before)


class Conformer(nnx.Module):
    """The layers' weights are stacked and scanned, so that compiling one compiles them all."""

    def __init__(
        self,
        *,
        layers: int,
        width: int,
        heads: int,
        ffn: int,
        kernel: int,
        dropout: float,
        rotary: bool,
        remat: bool,
        fused: bool,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        def layer(seed: Seed) -> ConformerLayer:
            return ConformerLayer(
                width=width,
                heads=heads,
                ffn=ffn,
                kernel=kernel,
                dropout=dropout,
                rotary=rotary,
                fused=fused,
                dtype=dtype,
                init=Initialiser(seed),
            )

        self.depth, self.width, self.heads, self.kernel = layers, width, heads, kernel
        self.remat, self.position_width = remat, width // heads if rotary else width
        self.layers = jax.vmap(layer)(random_bits(init.seed(), (layers,)))
        self.norm = LayerNorm(width, epsilon=1e-6)

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        context: Context,
        *,
        seed: Seed | None = None,
        skipped: Bool[Array, " layers"] | None = None,
        state: LayerState | None = None,
        all_layers: bool = False,
    ) -> tuple[Array, LayerState | None]:
        """With `all_layers`, the input and each layer's output are stacked on a first axis."""
        distances = sinusoids(context.visible.shape[-1], self.position_width)
        kept = () if self.remat else (KEPT,)

        def advance(x: Array, each: tuple) -> tuple[Array, tuple[Array | None, LayerState | None]]:
            layer, index, state = each

            def apply(x: Array) -> tuple[Array, LayerState | None]:
                return layer(x, distances, context, fold(seed, index), state)

            if skipped is None:
                y, state = apply(x)
            else:
                y, state = lax.cond(skipped[index], lambda x: (x, state), apply, x)
            return y, (x if all_layers else None, state)

        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        body = jax.checkpoint(advance, policy=policy, prevent_cse=False)
        x, (inputs, state) = _scan(body, x, (self.layers, jnp.arange(self.depth), state))
        x = self.norm(x)
        return x if inputs is None else jnp.concatenate([inputs, x[None]]), state

    def initial_state(self, batch: int, past: int) -> LayerState:
        shape = (self.depth, self.heads, batch, past, self.width // self.heads)
        before = jnp.zeros((self.depth, batch, self.kernel // 2, self.width))
        return LayerState(Memory(jnp.zeros(shape), jnp.zeros(shape)), before)


def _scan(body: Callable[[Array, Any], tuple[Array, Any]], x: Array, stacks: Any) -> tuple:
    """`lax.scan`, or a plain loop if some `stacks` are lists: a scan copies each slice it reads."""
    leaves, tree = jax.tree.flatten(stacks, lambda node: isinstance(node, list))
    if not any(isinstance(leaf, list) for leaf in leaves):
        return lax.scan(body, x, stacks)
    traced_once, outputs = jax.jit(body), []
    for index in range(len(leaves[0])):
        x, output = traced_once(x, jax.tree.unflatten(tree, map(itemgetter(index), leaves)))
        outputs.append(output)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *outputs)
