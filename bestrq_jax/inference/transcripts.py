"""A recogniser's result, and its forms as JSON and as subtitles."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bestrq_jax.data.tokenizer import Tokenizer
from bestrq_jax.decoding.ctc import Hypothesis

# A subtitle is one line, and ends at a pause.
_CUE_CHARACTERS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7.0, 1.0
# A token fires for a frame or two, which is too short to read.
_LINGER_SECONDS = 0.5


class Word(NamedTuple):
    word: str
    start: float
    end: float
    """In seconds, from its first token's first frame to the end of its last token's last."""


class Alternative(NamedTuple):
    text: str
    score: float


class Transcript(str):
    """The text, which also knows when its words were said."""

    words: list[Word]
    alternatives: list[Alternative]
    """Up to n, from this one down, if more than one was asked for."""
    finished: bool
    """False if a decoder reached its limit without ending the sentence."""

    @classmethod
    def of(
        cls,
        hypotheses: Sequence[Hypothesis],
        tokenizer: Tokenizer,
        *,
        frame_seconds: float,
        seconds: float,
        finished: bool = True,
        listed: bool = False,
    ) -> "Transcript":
        def time(frame: int) -> float:
            return round(min(frame * frame_seconds, seconds), 3)

        best = hypotheses[0]
        transcript = cls(tokenizer.decode(best.tokens))
        transcript.words = [
            Word(word, time(best.first_frames[first]), time(best.last_frames[last] + 1))
            for word, first, last in tokenizer.words(best.tokens)
        ]
        several = hypotheses if listed or len(hypotheses) > 1 else []
        transcript.alternatives = [
            Alternative(tokenizer.decode(h.tokens), h.score) for h in several
        ]
        transcript.finished = finished
        return transcript

    def to_json(self, **about: Any) -> str:
        """One line, which begins with `about`."""
        entries = about | {"text": str(self), "words": [word._asdict() for word in self.words]}
        if self.alternatives:
            entries["alternatives"] = [each._asdict() for each in self.alternatives]
        if not self.finished:
            entries["finished"] = False
        return json.dumps(entries, ensure_ascii=False)

    def to_srt(self) -> str:
        cues, blocks = list(_cues(self.words)), []
        for number, cue in enumerate(cues, 1):
            end = cue[-1].end + _LINGER_SECONDS
            if number < len(cues):
                end = min(end, cues[number][0].start)
            text = " ".join(word.word for word in cue)
            blocks.append(f"{number}\n{_clock(cue[0].start)} --> {_clock(end)}\n{text}\n\n")
        return "".join(blocks)


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end > _CUE_PAUSE_SECONDS
            or word.end - cue[0].start > _CUE_SECONDS
            or sum(len(each.word) + 1 for each in cue) + len(word.word) > _CUE_CHARACTERS
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"
