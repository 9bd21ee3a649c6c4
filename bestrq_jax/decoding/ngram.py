"""What a word-level n-gram model adds to a hypothesis's score."""

import math
import os
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path
from typing import Any

from bestrq_jax.data.tokenizer import Tokenizer, spelled
from bestrq_jax.decoding.arpa import open_model
from bestrq_jax.errors import UserError

# SpeechBrain's and pyctcdecode's values, so that an alpha and beta tuned there carry over.
_UNKNOWN = -10.0
_USUAL_WORD_LENGTH = 6

_IMPOSSIBLE = -100.0
"""In place of a model's -inf, which would leave nothing to compare."""
_WORDS_CHECKED = 2000


class NGram:
    """Scores a word as `alpha * log P(word | earlier words) + beta`. Threads may share it."""

    def __init__(
        self, path: str | os.PathLike[str], tokenizer: Tokenizer, alpha: float, beta: float
    ) -> None:
        self._model, words = open_model(Path(path))
        self._words = sorted(words)
        _check_spelling(path, self._words, tokenizer)
        from kenlm import State

        self._new_state = State
        self._weight, self._beta = alpha * math.log(10), beta
        self.order: int = self._model.order
        self.start = State()
        self._model.BeginSentenceWrite(self.start)
        self.unfinished = lru_cache(1 << 16)(self._unfinished)

    def score(self, state: Any, word: str) -> tuple[float, Any]:
        """Gives a finished word's score, and the state after it."""
        after = self._new_state()
        found = self._model.BaseFullScore(state, word if word.isascii() else spelled(word), after)
        log_prob = max(_IMPOSSIBLE, found.log_prob) + _UNKNOWN * found.oov
        return self._weight * log_prob + self._beta, after

    def _unfinished(self, start: str) -> float:
        """Gives a passing penalty for letters that begin no word, so the beam drops them early."""
        if not start.isascii():
            # A character that is spelled in bytes may still lack some of them.
            start = spelled(start).rstrip("\ufffd")
        place = bisect_left(self._words, start)
        if place < len(self._words) and self._words[place].startswith(start):
            return 0.0
        return _UNKNOWN * max(1, len(start) / _USUAL_WORD_LENGTH)


def _check_spelling(path: object, words: list[str], tokenizer: Tokenizer) -> None:
    sample = words[:: len(words) // _WORDS_CHECKED + 1]
    as_written = sum(map(tokenizer.covers, sample))
    for case, change in (("upper", str.upper), ("lower", str.lower)):
        if sum(tokenizer.covers(change(word)) for word in sample) > 5 * as_written:
            raise UserError(
                f"The recogniser writes in {case} case, and the words of {path} are not. "
                f"Use an n-gram model in {case} case."
            )
    if as_written <= len(sample) / 100:
        raise UserError(
            f"The recogniser can spell almost none of the words of {path}. "
            "Use a word-level n-gram model of its language."
        )
