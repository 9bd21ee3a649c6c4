"""The GRU decoder with location-aware attention.

A step's arrays are (batch, beam, ...). A row's hypotheses share its memory, and teacher forcing
is a beam of one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models import deferred
from bestrq_jax.models.deferred import Product
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.primitives import matmul, project
from bestrq_jax.models.recurrent import GRUCell


class Memory(NamedTuple):
    """What every step reads and none changes."""

    keys: Float[Array, "batch time attention"]
    real: Bool[Array, "batch time"]
    kernels: dict[str, Array]


class DecoderState(NamedTuple):
    hidden: Float[Array, "batch beam width"]
    context: Float[Array, "batch beam attention"]
    attention: Float[Array, "batch beam time"]


class Decoder(nnx.Module):
    """The last step's attention reaches this one's through `channels` filters of `radius`."""

    def __init__(
        self,
        *,
        inputs: int,
        encoded: int,
        width: int,
        attention: int,
        channels: int,
        radius: int,
        dropout: float,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, xavier=False, dtype=dtype, init=init)

        self.inputs, self.radius, self.dropout, self.dtype = inputs, radius, dropout, dtype
        self.cell = GRUCell(inputs + attention, width, orthogonal=True, init=init)
        self.key, self.query = linear(encoded, attention), linear(width, attention)
        self.filters = init.torch_uniform((2 * radius + 1, channels), 2 * radius + 1)
        self.location = linear(channels, attention)
        self.energy = init.torch_uniform((attention,), attention)
        self.context, self.output = linear(encoded, attention), linear(attention + width, width)

    def __call__(
        self,
        embedded: Float[Array, "batch tokens inputs"],
        encoded: Float[Array, "batch time encoded"],
        lengths: Int[Array, " batch"],
        *,
        seed: Seed | None = None,
    ) -> tuple[Float[Array, "batch tokens width"], Float[Array, "batch tokens time"]]:
        """Teacher forcing: the outputs and the attention weights. `seed` turns dropout on."""
        memory = self.remember(encoded, lengths)
        embedded = dropout(embedded.swapaxes(0, 1)[:, :, None], self.dropout, fold(seed, 0))

        def step(product: Product, state: DecoderState, x: tuple[Array, Array]) -> tuple:
            driven, index = x
            state = self._advance(product, driven, state, memory, fold(seed, index + 1))
            return state, state

        xs = project(embedded, memory.kernels["embedded"], self.dtype), jnp.arange(len(embedded))
        _, states = deferred.scan(step, memory.kernels, self.start(memory, 1), xs, self.dtype)
        states = jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), states)
        return self._emit(states), states.attention

    def remember(
        self, encoded: Float[Array, "batch time encoded"], lengths: Int[Array, " batch"]
    ) -> Memory:
        # A filler row attends to one frame, as a softmax over none is not a number.
        real = length_mask(jnp.maximum(lengths, 1), encoded.shape[1])
        encoded = jnp.where(real[..., None], encoded, 0)
        kernels = {
            "embedded": self.cell.input_kernel[: self.inputs],
            "input": self.cell.input_kernel[self.inputs :],
            "hidden": self.cell.hidden_kernel[...],
            "query": self.query.kernel[...],
            "filters": self._banded_filters(encoded.shape[1]),
            "values": encoded,
            "context": self.context.kernel[...],
        }
        return Memory(self.key(encoded) + _bias(self.query) + _bias(self.location), real, kernels)

    def start(self, memory: Memory, beam: int) -> DecoderState:
        width, attention = self.query.kernel.shape
        uniform = memory.real / memory.real.sum(-1, keepdims=True, dtype=jnp.float32)
        hidden, context = (jnp.zeros((len(uniform), beam, size)) for size in (width, attention))
        return DecoderState(hidden, context, jnp.repeat(uniform[:, None], beam, axis=1))

    def step(
        self, embedded: Float[Array, "batch beam inputs"], state: DecoderState, memory: Memory
    ) -> tuple[Float[Array, "batch beam width"], DecoderState]:
        product = deferred.products(memory.kernels, self.dtype)
        state = self._advance(product, product("embedded", embedded), state, memory, None)
        return self._emit(state), state

    def _emit(self, state: DecoderState) -> Array:
        return self.output(jnp.concatenate([state.context, state.hidden], axis=-1))

    def _advance(
        self,
        product: Product,
        driven: Array,
        state: DecoderState,
        memory: Memory,
        seed: Seed | None,
    ) -> DecoderState:
        driven += product("input", dropout(state.context, self.dropout, seed))
        hidden = self.cell(driven, product("hidden", state.hidden), state.hidden)
        filtered = self._filter(product, lax.stop_gradient(state.attention))
        energies = _energies(
            memory.keys,
            product("query", hidden),
            filtered,
            self.location.kernel[...],
            self.energy[...],
        )
        attention = jax.nn.softmax(jnp.where(memory.real[:, None], energies, -jnp.inf))
        context = product("context", product("values", attention)) + _bias(self.context)
        return DecoderState(hidden, context, attention)

    def _blocks(self, time: int) -> tuple[int, int]:
        """The frames in a block, and the blocks on each side that its filters reach."""
        return (time, 0) if time <= 2 * self.radius else (max(self.radius, 1), 1)

    def _banded_filters(self, time: int) -> Float[Array, "window block*channels"]:
        """The convolution of one block as a matrix, for a CPU's sake."""
        block, reach = self._blocks(time)
        read = jnp.arange(-reach * block, (reach + 1) * block)
        tap = read[:, None] - jnp.arange(block) + self.radius
        banded = (
            self.filters[...].at[tap].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
        return banded.reshape(len(read), -1)

    def _filter(self, product: Product, attention: Array) -> Float[Array, "batch beam time n"]:
        batch, beam, time = attention.shape
        block, reach = self._blocks(time)
        count = -(-time // block)
        edges = (reach * block, (count + reach) * block - time)
        blocks = jnp.pad(attention, ((0, 0), (0, 0), edges)).reshape(batch, beam, -1, block)
        windows = [blocks[:, :, first : first + count] for first in range(2 * reach + 1)]
        filtered = product("filters", jnp.concatenate(windows, axis=-1))
        return filtered.reshape(batch, beam, count * block, -1)[:, :, :time]


def _bias(layer: Linear) -> Array:
    assert layer.bias is not None
    return layer.bias[...]


@partial(jax.checkpoint, prevent_cse=False)
def _energies(
    keys: Float[Array, "batch time attention"],
    query: Float[Array, "batch beam attention"],
    filtered: Float[Array, "batch beam time channels"],
    location: Float[Array, "channels attention"],
    energy: Float[Array, " attention"],
) -> Float[Array, "batch beam time"]:
    """No array of (batch, beam, time, attention) is ever stored."""

    def fused() -> Array:
        placed = sum(filtered[..., index, None] * row for index, row in enumerate(location))
        return (jnp.tanh(keys[:, None] + query[:, :, None] + placed) * energy).sum(-1)

    @partial(jax.checkpoint, prevent_cse=False)
    def hypothesis(keys: Array, query: Array, filtered: Array) -> Array:
        # A channel of ones adds the query, so that its gradient is part of a product too.
        filtered = jnp.pad(filtered, ((0, 0), (0, 1)), constant_values=1)
        total = keys + matmul(filtered, jnp.vstack([location, query]), jnp.float32)
        return jnp.matmul(jnp.tanh(total), energy)

    def row(arrays: tuple[Array, Array, Array]) -> Array:
        return lax.map(lambda own: hypothesis(arrays[0], *own), arrays[1:])

    # One hypothesis at a time stays in a CPU's cache.
    return lax.platform_dependent(cpu=lambda: lax.map(row, (keys, query, filtered)), default=fused)
