"""Encoding audio as it arrives, with the result of chunked encoding of the whole."""

import numpy as np
import soxr
from numpy.typing import ArrayLike

from bestrq_jax.audio.reading import SAMPLE_RATE, to_model_audio
from bestrq_jax.errors import UserError
from bestrq_jax.inference.encoder import CompiledEncoder
from bestrq_jax.inference.view import Chunking, Layers

LONGEST_CHUNK, LONGEST_PAST = 2**10, 2**14
"""In encoder frames. The scores of both together take a gigabyte at the recipe's size."""

_NOTHING = np.zeros(0, np.float32)


def fits_a_stream(chunking: Chunking) -> bool:
    return chunking.size <= LONGEST_CHUNK and chunking.past <= LONGEST_PAST


class Stream:
    """One recording: `push` its pieces in order, then `finish`. Made by `Model.stream`."""

    def __init__(
        self, encoder: CompiledEncoder, chunking: Chunking, layers: Layers, sample_rate: int
    ) -> None:
        if not fits_a_stream(chunking):
            raise UserError(
                f"a stream has constant memory, so it takes a chunk_size up to {LONGEST_CHUNK:,},"
                f" and left_chunks that hold up to {LONGEST_PAST:,} frames. Try 8 and 16."
            )
        to_model_audio(np.zeros(1000), sample_rate)  # Refuses a rate as it does for a whole clip.
        self._resampler = None
        if sample_rate != SAMPLE_RATE:
            self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1, dtype="float32")
        self._encoder, self._layers = encoder, layers
        self._filterbank = filterbank = encoder.module.filterbank
        self._chunk_frames = filterbank.subsampling * chunking.size
        self._advance = self._chunk_frames * filterbank.hop
        self._span = self._advance + max(0, filterbank.window - filterbank.hop)
        # Windows are centred, so the first one begins before the audio does.
        self._buffer = np.zeros(filterbank.window // 2, np.float32)
        self._heard = self._encoded_frames = 0
        self._finished = False
        self._state = encoder.initial_state(chunking.past)
        # Compiles now, so that the first chunk of a live source is not late.
        silence = np.zeros(self._span, np.float32)
        encoder.step(silence, 0, self._state, layers=layers)[0].block_until_ready()

    @property
    def delay(self) -> float:
        """The seconds of 16 kHz audio, from a chunk's start, that it takes to complete it."""
        return (self._span - self._filterbank.window // 2) / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        """The audio that has been pushed."""
        return self._heard / SAMPLE_RATE

    def push(self, piece: ArrayLike) -> np.ndarray:
        """Takes any number of mono samples, and returns the frames of the chunks they complete."""
        self._append(_samples(piece), last=False)
        chunks = []
        while len(self._buffer) >= self._span:
            chunks.append(self._encode(self._chunk_frames))
        # A view would keep all of a large piece alive.
        self._buffer = self._buffer.copy()
        return self._join(chunks)

    def finish(self) -> np.ndarray:
        """Ends the stream, and returns the frames that are left."""
        self._append(_NOTHING, last=True)
        total = self._filterbank.frames(self._heard) if self._heard else 0
        chunks = []
        while (left := total - self._encoded_frames) > 0:
            self._buffer = np.pad(self._buffer, (0, self._span))
            chunks.append(self._encode(min(left, self._chunk_frames)))
        return self._join(chunks)

    def _append(self, audio: np.ndarray, *, last: bool) -> None:
        if self._finished:
            raise UserError("this stream has finished. Start another with `stream()`.")
        self._finished = last
        if self._resampler is not None:
            audio = self._resampler.resample_chunk(audio, last=last)
        self._buffer = np.concatenate([self._buffer, audio])
        self._heard += len(audio)

    def _encode(self, frames: int) -> np.ndarray:
        audio, self._buffer = self._buffer[: self._span], self._buffer[self._advance :]
        encoded, self._state = self._encoder.step(audio, frames, self._state, layers=self._layers)
        self._encoded_frames += frames
        return np.asarray(encoded)[..., : self._filterbank.encoded(frames), :]

    def _join(self, chunks: list[np.ndarray]) -> np.ndarray:
        none = np.zeros(self._layers.shape(0, self._encoder.width), np.float32)
        return np.concatenate([none, *chunks], axis=-2)


def _samples(piece: ArrayLike) -> np.ndarray:
    audio = np.asarray(piece)
    # The axes of a short piece with several channels could not be told apart.
    if audio.ndim == 0 or audio.shape[1:] not in ((), (1,)):
        raise UserError(
            f"a stream takes mono arrays of shape (samples,), and this piece has {audio.shape}."
            " Pass one channel, as piece[:, 0], and bytes through numpy.frombuffer."
        )
    return to_model_audio(audio, SAMPLE_RATE) if audio.size else _NOTHING
