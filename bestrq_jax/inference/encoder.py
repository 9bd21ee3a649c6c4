"""A run's speech encoder as compiled functions: one for batches, one for a stream's chunks."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bestrq_jax.errors import UserError
from bestrq_jax.inference.view import Chunking, Layers
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.encoder import SpeechEncoder, StreamState
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import Weights
from bestrq_jax.training.saved import Saved


class CompiledEncoder:
    def __init__(self, saved: Saved, head: Callable[[Any, Array], Array] | None = None) -> None:
        """`head` takes the model and the encoder's frames, and gives what is returned instead."""
        self.module: SpeechEncoder = getattr(saved.model(), "encoder", None)  # type: ignore[assignment]
        if not isinstance(self.module, SpeechEncoder):
            raise UserError(f"the model of {saved.run.path} has no speech encoder.")
        self.depth, self.width = self.module.conformer.depth, self.module.conformer.width
        self._head = head or (lambda model, frames: frames)
        if head:
            frame = jax.ShapeDtypeStruct((1, self.width), jnp.float32)
            self.width = jax.eval_shape(head, saved.model(), frame).shape[-1]
        self.stride = self.module.filterbank.stride
        self._skeleton, self._weights = saved.skeleton, saved.weights
        self._place = next(iter(saved.weights.values())).sharding
        # The weights are arguments: as constants, they would be copied into every compilation.
        self._encode = jit(self._trace_encode, static_argnames="layers")
        self._step = jit(self._trace_step, static_argnames="layers")

    def frames(self, samples: int) -> int:
        return samples // self.stride + 1

    def encode(
        self, audio: Any, samples: Any, *, chunking: Chunking | None, layers: Layers
    ) -> Float[Array, "batch *layers time width"]:
        return self._encode(self._weights, audio, samples, chunking, layers=layers)

    def step(
        self, audio: Any, frames: int, state: StreamState, *, layers: Layers
    ) -> tuple[Float[Array, "*layers time width"], StreamState]:
        """Encodes the whole windows of `audio`, of which the first `frames` are real."""
        return self._step(self._unstacked, audio, frames, state, layers=layers)

    def initial_state(self, past: int) -> StreamState:
        # Placed like the states that come back from `step`, so that those compile nothing new.
        return jax.device_put(self.module.initial_state(1, past), self._place)

    @cached_property
    def _unstacked(self) -> Weights:
        """Copying a layer's weights out of their stack would take longer than a chunk's work."""
        stacks = [name for name in self._weights if name.startswith("encoder.conformer.layers.")]
        # On a CPU, these share the stacks' memory.
        views = {name: list(np.asarray(self._weights[name])) for name in stacks}
        return self._weights | jax.device_put(views, self._place, may_alias=True)

    def _trace_encode(
        self,
        weights: Weights,
        audio: Float[Array, "batch samples"],
        samples: Int[Array, " batch"],
        chunking: Chunking | None,
        layers: Layers,
    ) -> Array:
        model = self._skeleton.bind(weights)
        encoder = model.encoder
        chunks = chunking and Chunks(*(jnp.full(len(audio), size) for size in chunking))
        skipped = None
        if layers.stacked and layers.number is not None:
            skipped = jnp.arange(self.depth) >= layers.number
        features, frames = encoder.features(audio, samples)
        encoded = encoder(
            features, frames, chunks=chunks, skipped=skipped, all_layers=layers.stacked
        )
        return self._head(model, layers.pick(encoded))

    def _trace_step(
        self,
        weights: Weights,
        audio: Float[Array, " samples"],
        frames: Int[Array, ""],
        state: StreamState,
        layers: Layers,
    ) -> tuple[Array, StreamState]:
        model = self._skeleton.bind(weights)
        encoder = model.encoder
        features = encoder.normaliser(encoder.filterbank.decibels(audio[None]), frames[None])
        encoded, state = encoder.step(features, frames[None], state, all_layers=layers.stacked)
        return self._head(model, layers.pick(encoded))[0], state
