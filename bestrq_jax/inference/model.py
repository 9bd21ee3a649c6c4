"""What a loaded speech encoder can do."""

import os
from typing import Any

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.console import warn
from bestrq_jax.errors import UserError
from bestrq_jax.inference.adapting import adaptation_command
from bestrq_jax.inference.clips import Audio, gather, gather_named
from bestrq_jax.inference.embedding import Embedder
from bestrq_jax.inference.encoder import CompiledEncoder
from bestrq_jax.inference.loading import Loaded, Written, output_folder, write_each
from bestrq_jax.inference.npy import write_npy
from bestrq_jax.inference.streaming import Stream
from bestrq_jax.inference.view import Chunking, Layer, Layers
from bestrq_jax.inference.windows import WINDOW_SECONDS
from bestrq_jax.training.saved import Saved


class Embedding(Loaded):
    """A model that holds the speech encoder, and gives its frames."""

    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        self._encoder = CompiledEncoder(saved)
        self.layers, self.width = self._encoder.depth, self._encoder.width
        self.frame_seconds = self._encoder.stride / SAMPLE_RATE
        self.can_stream = self._encoder.module.causal

    def embed(
        self,
        audio: Audio,
        sample_rate: int = SAMPLE_RATE,
        *,
        layer: Layer = -1,
        chunk_size: int | None = None,
        left_chunks: int | None = None,
        channel: int | None = None,
        root: str | None = None,
        window_seconds: float = WINDOW_SECONDS,
        batch_seconds: float | None = None,
    ) -> Any:
        """Float32 frames of shape (frames, width), or (layers + 1, frames, width) for "all".

        A file or an array gives one array, and a list of them a list. Folders and manifests give
        a dict by name, without the files that are bad. `sample_rate` is that of the arrays.
        """
        embedder = self._embedder(layer, chunk_size, left_chunks, window_seconds, batch_seconds)
        return embedder.collect(gather(audio, sample_rate=sample_rate, channel=channel, root=root))

    def embed_to_folder(
        self,
        audio: Audio,
        out: str | os.PathLike[str],
        *,
        layer: Layer = -1,
        chunk_size: int | None = None,
        left_chunks: int | None = None,
        channel: int | None = None,
        root: str | None = None,
        window_seconds: float = WINDOW_SECONDS,
        batch_seconds: float | None = None,
    ) -> Written:
        """`embed` of files, folders and manifests into `.npy` files, in bounded memory."""
        embedder = self._embedder(layer, chunk_size, left_chunks, window_seconds, batch_seconds)
        folder = output_folder(out)
        inputs = gather_named(audio, channel=channel, root=root)
        assert inputs.names is not None
        paths = [folder / f"{name}.npy" for name in inputs.names]

        def write(index: int, blocks: Any) -> None:
            write_npy(paths[index], embedder.shape(inputs.clips[index]), blocks)

        return write_each(inputs, paths, embedder(inputs.clips), write)

    def _stream_chunking(self, chunk_size: int, left_chunks: int) -> Chunking:
        if not self.can_stream:
            raise UserError(
                f"{self.saved.run.path} cannot stream, as its features depend on the whole"
                f" utterance. Adapt it, then load the new run:\n  {adaptation_command(self.saved)}"
            )
        if not self.saved.config.model.chunk_probability:
            warn("this run has model.chunk_probability=0, so it was not trained for chunks.")
        return Chunking.choose(chunk_size, left_chunks)

    def _embedder(
        self,
        layer: Layer,
        chunk_size: int | None,
        left_chunks: int | None,
        window_seconds: float,
        batch_seconds: float | None,
    ) -> Embedder:
        chunking, layers = (
            Chunking.if_any(chunk_size, left_chunks),
            Layers.choose(layer, self.layers),
        )
        return Embedder(self._encoder, layers, chunking, window_seconds, batch_seconds)


class Model(Embedding):
    """A pretrained speech encoder."""

    def stream(
        self,
        *,
        chunk_size: int = 8,
        left_chunks: int = 16,
        sample_rate: int = SAMPLE_RATE,
        layer: Layer = -1,
    ) -> Stream:
        """A stream whose frames are those of `embed` with the same chunk size and left context."""
        chunking = self._stream_chunking(chunk_size, left_chunks)
        return Stream(self._encoder, chunking, Layers.choose(layer, self.layers), sample_rate)
