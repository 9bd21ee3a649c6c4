"""A loaded CTC recogniser: transcripts of whole recordings, and of live audio."""

import codecs
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.data.tokenizer import Tokenizer
from bestrq_jax.decoding.ctc import Greedy, Hypothesis
from bestrq_jax.decoding.ctc_beam import BeamSearch
from bestrq_jax.errors import UserError
from bestrq_jax.inference.clips import Audio, Clip, gather
from bestrq_jax.inference.embedding import Blocks, Embedder
from bestrq_jax.inference.encoder import CompiledEncoder
from bestrq_jax.inference.model import Embedding
from bestrq_jax.inference.recogniser import Recogniser
from bestrq_jax.inference.streaming import Stream
from bestrq_jax.inference.transcripts import Transcript
from bestrq_jax.inference.view import Chunking, Layers
from bestrq_jax.inference.windows import WINDOW_SECONDS
from bestrq_jax.training.saved import Saved


class TextStream:
    """One recording: `push` its pieces in order, then `finish`. Each returns the text it adds."""

    def __init__(self, scores: Stream, tokenizer: Tokenizer, frame_seconds: float) -> None:
        self._scores, self._tokenizer, self._frame_seconds = scores, tokenizer, frame_seconds
        self._greedy, self.delay = Greedy(), scores.delay
        # A character can be spelled in several tokens of one byte each.
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun, self._space = False, ""

    def push(self, piece: ArrayLike) -> str:
        return self._read(self._scores.push(piece), last=False)

    def finish(self) -> str:
        return self._read(self._scores.finish(), last=True)

    @property
    def transcript(self) -> Transcript:
        """All so far, with word times."""
        best, seconds = [self._greedy.hypothesis()], self._scores.seconds
        return Transcript.of(
            best, self._tokenizer, frame_seconds=self._frame_seconds, seconds=seconds
        )

    def _read(self, scores: np.ndarray, *, last: bool) -> str:
        tokens = self._greedy.push(scores.argmax(-1))
        spelling = "".join(self._tokenizer.spellings[token] for token in tokens)
        text = self._characters.decode(spelling.encode(errors="surrogateescape"), last)
        # A space waits for the word after it, so that none leads, trails or is doubled.
        text = re.sub(r"\s+", " ", self._space + text)
        text = text if self._begun else text.lstrip()
        shown = text.rstrip()
        self._begun, self._space = self._begun or bool(shown), text[len(shown) :]
        return shown


class CTCRecogniser(Embedding, Recogniser):
    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        self.tokenizer: Tokenizer = self._task({}).tokenizer
        self._scorer = CompiledEncoder(saved, lambda model, frames: model.head(frames))
        self._last = Layers.choose(-1, self.layers)

    def log_probs(
        self,
        audio: Audio,
        sample_rate: int = SAMPLE_RATE,
        *,
        chunk_size: int | None = None,
        left_chunks: int | None = None,
        channel: int | None = None,
        root: str | None = None,
    ) -> Any:
        """Arrays of (frames, tokens), arranged as `embed` does. `tokenizer.pieces` names them."""
        chunking = Chunking.if_any(chunk_size, left_chunks)
        scorer = Embedder(self._scorer, self._last, chunking, WINDOW_SECONDS, None, "scoring")
        return scorer.collect(gather(audio, sample_rate=sample_rate, channel=channel, root=root))

    def transcripts(
        self,
        clips: Sequence[Clip],
        *,
        chunk_size: int | None = None,
        left_chunks: int | None = None,
        window_seconds: float = WINDOW_SECONDS,
        batch_seconds: float | None = None,
        nbest: int = 1,
        **decode: Any,
    ) -> Iterator[tuple[int, Transcript | BadAudio]]:
        """`decode` changes the run's settings. Without any, chunks are decoded as a stream is."""
        chunking = Chunking.if_any(chunk_size, left_chunks)
        search = None if chunking and not decode else self._task(decode).search
        if nbest < 1 or (nbest > 1 and not search):
            raise UserError(f"nbest is {nbest}. Give 1 or more, and for more a beam above 1.")
        if search and nbest > 1:
            # Pruning by history would leave only hypotheses that differ in their last words.
            search = copy.copy(search)
            search.prune_history = False
        sizes = window_seconds, batch_seconds
        for index, blocks in Embedder(self._scorer, self._last, chunking, *sizes, "transcribing")(
            clips
        ):
            try:
                best = _decode(blocks, search, nbest)
            except BadAudio as error:
                yield index, error
                continue
            seconds = clips[index].samples / SAMPLE_RATE
            yield (
                index,
                Transcript.of(
                    best,
                    self.tokenizer,
                    frame_seconds=self.frame_seconds,
                    seconds=seconds,
                    listed=nbest > 1,
                ),
            )

    def stream(
        self, *, chunk_size: int = 8, left_chunks: int = 16, sample_rate: int = SAMPLE_RATE
    ) -> TextStream:
        """A stream whose text is that of `transcribe` with the same chunk size and left context."""
        chunking = self._stream_chunking(chunk_size, left_chunks)
        scores = Stream(self._scorer, chunking, self._last, sample_rate)
        return TextStream(scores, self.tokenizer, self.frame_seconds)


def _decode(blocks: Blocks, settings: BeamSearch | None, nbest: int) -> list[Hypothesis]:
    if settings:
        search = settings.start()
        for block in blocks:
            search.push(block)
        return search.finish(nbest)
    greedy = Greedy()
    for block in blocks:
        greedy.push(block.argmax(-1))
    return [greedy.hypothesis()]
