"""Which of the encoder's layers to return, and how much context each frame has."""

from numbers import Integral
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from bestrq_jax.errors import UserError
from bestrq_jax.models.conformer import UNLIMITED

Layer = int | Literal["all"]


class Layers(NamedTuple):
    """Layer 0 is the input of the first of `depth` layers. No `number` means all of them."""

    number: int | None
    depth: int

    @classmethod
    def choose(cls, layer: Layer, depth: int) -> "Layers":
        if layer == "all":
            return cls(None, depth)
        if not (_is_whole(layer) and -depth - 1 <= layer <= depth):
            raise UserError(
                f'layer is {layer!r}. Give 0 (the input of the first layer) to {depth}, or "all".'
            )
        return cls(int(layer) % (depth + 1), depth)

    @property
    def stacked(self) -> bool:
        """Whether the encoder must return more than its result."""
        return self.number != self.depth

    def pick(
        self, encoded: Float[Array, "*layers batch time width"]
    ) -> Float[Array, "batch *layers time width"]:
        if self.number is None:
            return jnp.moveaxis(encoded, 1, 0)
        return encoded[self.number] if self.stacked else encoded

    def shape(self, frames: int, width: int) -> tuple[int, ...]:
        return (self.depth + 1, frames, width) if self.number is None else (frames, width)


class Chunking(NamedTuple):
    """A frame sees its own chunk of `size` frames, and `left` chunks before it."""

    size: int
    left: int

    @classmethod
    def choose(cls, chunk_size: int, left_chunks: int | None) -> "Chunking":
        if not (_is_whole(chunk_size) and chunk_size >= 1):
            raise UserError(f"chunk_size is {chunk_size!r}. Give a count of frames, such as 8.")
        left = UNLIMITED if left_chunks is None else left_chunks
        if not (_is_whole(left) and left >= 0):
            raise UserError(f"left_chunks is {left_chunks!r}. Give a count of chunks, 0 or more.")
        return cls(min(int(chunk_size), UNLIMITED), min(int(left), UNLIMITED))

    @classmethod
    def if_any(cls, chunk_size: int | None, left_chunks: int | None) -> "Chunking | None":
        if chunk_size is None and left_chunks is not None:
            raise UserError("left_chunks counts chunks, so it needs a chunk_size. Give both.")
        return None if chunk_size is None else cls.choose(chunk_size, left_chunks)

    @property
    def past(self) -> int:
        return self.size * self.left


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
