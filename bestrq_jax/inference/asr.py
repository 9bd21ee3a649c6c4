"""A loaded sequence-to-sequence recogniser."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.audio.voice_activity import voiced_spans
from bestrq_jax.console import progress, warn
from bestrq_jax.data.tokenizer import Tokenizer
from bestrq_jax.decoding.beam import Hypotheses
from bestrq_jax.decoding.ctc import Hypothesis
from bestrq_jax.errors import UserError
from bestrq_jax.inference.batching import run_batches
from bestrq_jax.inference.clips import Clip
from bestrq_jax.inference.recogniser import Recogniser
from bestrq_jax.inference.transcripts import Alternative, Transcript, Word
from bestrq_jax.inference.windows import check_window
from bestrq_jax.models import rnn_lm
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.seq2seq import Search
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks import asr_lengths, asr_options
from bestrq_jax.training.other_runs import open_other
from bestrq_jax.training.saved import Saved

# A decoder loses its place in audio that is much longer than any that it learned from.
_BEYOND_TRAINING, _USUAL_WINDOW_SECONDS, _LONGEST_WINDOW_SECONDS = 1.25, 40.0, 300.0


class _Part(NamedTuple):
    """What was heard in a stretch of a recording."""

    start: int
    best: Transcript
    ranked: list[Alternative]


class AttentionRecogniser(Recogniser):
    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        task = self._task({})
        self.tokenizer: Tokenizer = task.tokenizer
        self._stride = task.filterbank.stride
        self.frame_seconds = self._stride / SAMPLE_RATE
        trained = (asr_lengths.longest_trained(saved.run.assets) or math.inf) / SAMPLE_RATE
        self.window_seconds = float(np.clip(_BEYOND_TRAINING * trained, 1, _USUAL_WINDOW_SECONDS))
        self._lm: tuple[Weights, Weights] = {}, {}

        def search(
            weights: Weights, lm: Weights, settings: Search, audio: Array, samples: Array
        ) -> Hypotheses:
            model = saved.model(weights)
            features, frames = model.encoder.features(audio, samples)
            encoded = model.encode(features, jnp.where(samples > 0, frames, 0))
            return model.search(*encoded, settings, rnn_lm.from_weights(lm, model.decoder.dtype))

        self._search = jit(search)

    def transcripts(
        self,
        clips: Sequence[Clip],
        *,
        window_seconds: float | None = None,
        batch_seconds: float | None = None,
        nbest: int = 1,
        **decode: Any,
    ) -> Iterator[tuple[int, Transcript | BadAudio]]:
        """`decode` changes the run's settings. Audio over `window_seconds` is cut at its pauses."""
        task = self._task(decode)
        settings = asr_options.search_of(task.config, final=True, n_best=nbest)
        window_seconds = self.window_seconds if window_seconds is None else window_seconds
        check_window(window_seconds, _LONGEST_WINDOW_SECONDS)
        if not 1 <= nbest <= settings.beam:
            raise UserError(f"nbest is {nbest}. Give 1 to the beam's {settings.beam}.")
        if (lm := task.shared(open_other)) is not self._lm[0]:
            self._lm = lm, jax.device_put(lm)
        fixed, window = (self.saved.weights, self._lm[1], settings), window_seconds * SAMPLE_RATE

        pieces: list[tuple[int, int, Clip]] = []
        waiting: dict[int, tuple[int, list[_Part]]] = {}
        for index, clip in enumerate(clips):
            try:
                cut = _cut(clip, round(window))
            except BadAudio as error:
                yield index, error
                continue
            pieces += [(index, *each) for each in cut]
            waiting[index] = len(cut), []
            if not cut:
                yield index, _join([], nbest)

        audio = [piece for *_, piece in pieces]
        seconds = sum(piece.samples for piece in audio) / SAMPLE_RATE
        with progress("transcribing (seconds of audio)", np.ceil(seconds)) as advance:
            for row, found in run_batches(
                lambda *batch: self._search(*fixed, *batch),
                audio,
                stride=self._stride,
                batch_seconds=batch_seconds,
            ):
                index, start, piece = pieces[row]
                advance(piece.samples / SAMPLE_RATE)
                if index not in waiting:
                    continue
                if isinstance(found, BadAudio):
                    del waiting[index]
                    yield index, found
                    continue
                count, parts = waiting[index]
                parts.append(self._read(found, start, piece.samples))
                if len(parts) == count:
                    del waiting[index]
                    _warn_if_unfinished(parts, clips[index], index)
                    yield index, _join(sorted(parts), nbest)

    def _read(self, found: Hypotheses, start: int, samples: int) -> _Part:
        hypotheses: list[Hypothesis] = []
        for tokens, peaks, length, score, _ in zip(*found, strict=True):
            if not hypotheses or np.isfinite(score):
                # Attention may look back, but words are said in order.
                frames = np.maximum.accumulate(peaks[:length]).tolist()
                hypotheses.append(
                    Hypothesis(tokens[:length].tolist(), frames, frames, float(score))
                )
        times = {"frame_seconds": self.frame_seconds, "seconds": samples / SAMPLE_RATE}
        best = Transcript.of(hypotheses, self.tokenizer, **times, finished=bool(found.ended[0]))
        return _Part(start, best, best.alternatives or [Alternative(best, hypotheses[0].score)])


def _cut(clip: Clip, window: int) -> list[tuple[int, Clip]]:
    """The clip, or its stretches between pauses, each with its start."""
    if clip.samples <= window:
        return [(0, clip)]
    return [(start, clip.part(start, stop)) for start, stop in voiced_spans(clip.blocks(), window)]


def _warn_if_unfinished(parts: Sequence[_Part], clip: Clip, index: int) -> None:
    if starts := [part.start for part in parts if not part.best.finished]:
        utterance = getattr(clip, "utterance", None)
        name = utterance.path if utterance else f"input {index + 1}"
        where = f" at {min(starts) / SAMPLE_RATE:,.1f} s" * (len(parts) > 1)
        warn(f"the decoder never ended the sentence{where} in {name}, so its text is doubtful.")


def _join(parts: Sequence[_Part], nbest: int) -> Transcript:
    """A recording's transcript. Each alternative differs from it in one part."""

    def with_change(place: int, other: Alternative) -> Alternative:
        chosen = [other if at == place else part.ranked[0] for at, part in enumerate(parts)]
        text = " ".join(each.text for each in chosen if each.text)
        return Alternative(text, float(np.mean([each.score for each in chosen])))

    transcript = Transcript(" ".join(part.best for part in parts if part.best))
    transcript.words = [
        Word(word, *(round(part.start / SAMPLE_RATE + time, 3) for time in times))
        for part in parts
        for word, *times in part.best.words
    ]
    changes = sorted(
        (part.ranked[0].score - other.score, place, other)
        for place, part in enumerate(parts)
        for other in part.ranked[1:]
    )
    transcript.alternatives = []
    if nbest > 1 and parts and math.isfinite(sum(part.ranked[0].score for part in parts)):
        picked = [(0, parts[0].ranked[0]), *(change[1:] for change in changes[: nbest - 1])]
        transcript.alternatives = [with_change(*each) for each in picked]
    transcript.finished = all(part.best.finished for part in parts)
    return transcript
