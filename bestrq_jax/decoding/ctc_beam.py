"""CTC prefix beam search, with an optional n-gram model. The blank is id 0.

A beam is a text and the token of its latest frame. Paths that agree on both are summed, however
their tokens cut the text up. Most frames have few beams and tokens, so this is plain Python:
NumPy's cost for each call would outweigh the work.
"""

import math
import os
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from jaxtyping import Float

from bestrq_jax.data.tokenizer import Tokenizer
from bestrq_jax.decoding.ctc import Hypothesis
from bestrq_jax.decoding.ngram import NGram
from bestrq_jax.errors import UserError

_BLOCK_FRAMES = 256
_LONGEST_WORD = 200
"""Longer is taken as finished, or in a script without spaces each step would copy the text."""


class _History(dict[str, "_History"]):
    """Finished words. `history[word]` is one word more, and the same object each time.

    It holds no earlier history, so those that no beam uses are freed.
    """

    __slots__ = ("ngram", "recent", "score", "state")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(
        self, ngram: NGram | None, recent: tuple[str, ...], score: float, state: Any
    ) -> None:
        self.ngram, self.recent, self.score, self.state = ngram, recent, score, state

    def __missing__(self, word: str) -> "_History":
        score, state = self.ngram.score(self.state, word) if self.ngram else (0.0, None)
        longer = self[word] = _History(
            self.ngram, (*self.recent[1:], word), self.score + score, state
        )
        return longer


_Trail = tuple[Any, int, int, int] | None
"""The trail before, then a token with its first and last frame. Beams share their pasts."""
_Beam = tuple[float, _History, str, int, _Trail]
"""The CTC log-probability, finished words, unfinished word, latest frame's token, and trail."""


class BeamSearch:
    """The settings and the n-gram model, which any number of threads may share.

    A frame tries its best token and those above `token_prune`. It keeps at most `beam` beams,
    within `beam_prune` of the best. With `prune_history`, it keeps only the best of those that
    differ in nothing but words too old for the n-gram model to see.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        beam: int = 200,
        beam_prune: float = -10.0,
        token_prune: float = -5.0,
        prune_history: bool = True,
        ngram: str | os.PathLike[str] | None = None,
        alpha: float = 0.8,
        beta: float = 1.2,
    ) -> None:
        if beam < 1:
            raise UserError("The beam must be 1 or more.")
        if not (beam_prune <= 0 and token_prune <= 0):
            raise UserError("Pruning thresholds are log-probabilities. Make them 0 or less.")
        if not (0 <= alpha < math.inf and math.isfinite(beta)):
            raise UserError("alpha must be 0 or more, and both it and beta finite.")
        self.beam, self.beam_prune, self.token_prune = beam, beam_prune, token_prune
        self.prune_history = prune_history
        self.ngram = None if ngram is None else NGram(ngram, tokenizer, alpha, beta)
        # What each token adds to the unfinished word, then the words that it starts.
        self.parts = [re.split(r"\s", spelling) for spelling in tokenizer.spellings]

    def start(self) -> "Search":
        return Search(self)

    def search(
        self, log_probs: Float[np.ndarray, "frames tokens"], n_best: int = 10
    ) -> list[Hypothesis]:
        search = self.start()
        search.push(log_probs)
        return search.finish(n_best)


class Search:
    """One recording's search. How its frames are cut into blocks makes no difference."""

    def __init__(self, settings: BeamSearch) -> None:
        self._settings, self._frame = settings, 0
        ngram = settings.ngram
        remembered = ngram.order - 1 if ngram else 1
        nothing = _History(ngram, ("",) * remembered, 0.0, ngram.start if ngram else None)
        self._beams: list[_Beam] = [(0.0, nothing, "", 0, None)]

    def push(self, log_probs: Float[np.ndarray, "frames tokens"]) -> None:
        log_probs, size = np.asarray(log_probs), len(self._settings.parts)
        if log_probs.shape[1:] != (size,):
            raise UserError(f"Scores of shape {log_probs.shape} do not fit {size} tokens.")
        for choices in _choices(log_probs, self._settings.token_prune):
            self._advance(self._ranked(choices))
            self._frame += 1

    def finish(self, n_best: int = 10) -> list[Hypothesis]:
        """Gives the best texts, each once, best first. Scores include the n-gram model's."""
        texts: dict[_History, list[_Beam]] = {}
        for beam in sorted(self._beams, key=itemgetter(0), reverse=True):
            _, history, word, _, _ = beam
            texts.setdefault(history[word] if word else history, []).append(beam)
        ranked = [
            (history.score + float(np.logaddexp.reduce([beam[0] for beam in beams])), beams[0][4])
            for history, beams in texts.items()
        ]
        ranked.sort(key=itemgetter(0), reverse=True)
        return [_unwind(trail, score) for score, trail in ranked[:n_best]]

    def _ranked(self, choices: list[tuple[float, int]]) -> list[tuple]:
        """Extends every beam by every choice, and gives those that stay, best first."""
        settings, exp, log1p = self._settings, math.exp, math.log1p
        unfinished = settings.ngram.unfinished if settings.ngram else None
        candidates, floor, margin = [], -math.inf, settings.beam_prune
        for log_prob, token in choices:
            ending, *starts = settings.parts[token]
            sums: dict[tuple[_History, str], tuple[float, _Beam]] = {}
            for beam in self._beams:
                score, history, word, latest, _ = beam
                if token != latest:
                    word += ending
                    for start in starts:
                        history, word = history[word] if word else history, start
                text = history, word
                if text in sums:
                    other, source = sums[text]
                    # The likelier source gives the tokens and their frames.
                    beam = beam if score > source[0] else source
                    score = max(score, other) + log1p(exp(-abs(score - other)))
                sums[text] = score, beam
            for (history, word), (score, source) in sums.items():
                score += log_prob
                total = score + history.score
                if unfinished and total >= floor:
                    total += unfinished(word)
                if total >= floor:
                    candidates.append((total, score, history, word, token, source))
                    if total + margin > floor:
                        floor = total + margin
        candidates.sort(key=itemgetter(0), reverse=True)
        return [candidate for candidate in candidates[: settings.beam] if candidate[0] >= floor]

    def _advance(self, ranked: list[tuple]) -> None:
        frame, prune_history = self._frame, self._settings.prune_history
        self._beams, seen = [], set()
        for _, score, history, word, token, (_, _, _, latest, trail) in ranked:
            if prune_history:
                if (future := (history.recent, word, token)) in seen:
                    continue
                seen.add(future)
            if token and token == latest:
                trail = trail[0], token, trail[2], frame
            elif token:
                trail = trail, token, frame, frame
                if len(word) > _LONGEST_WORD:
                    history, word = history[word], ""
            self._beams.append((score, history, word, token, trail))


def _choices(log_probs: np.ndarray, threshold: float) -> Iterator[list[tuple[float, int]]]:
    """Gives each frame's tokens to try, with their log-probabilities, likeliest first."""
    for start in range(0, len(log_probs), _BLOCK_FRAMES):
        block = log_probs[start : start + _BLOCK_FRAMES]
        best = np.arange(len(block)), block.argmax(1)
        if not np.isfinite(block[best]).all():
            raise UserError("The model's scores are not finite. Use an earlier checkpoint.")
        chosen = block > threshold
        chosen[best] = True
        pairs = list(zip(block[chosen].tolist(), chosen.nonzero()[1].tolist(), strict=True))
        end = 0
        for count in chosen.sum(1).tolist():
            end += count
            yield sorted(pairs[end - count : end], reverse=True)


def _unwind(trail: _Trail, score: float) -> Hypothesis:
    steps = []
    while trail:
        steps.append(trail)
        trail = trail[0]
    steps.reverse()
    tokens, first_frames, last_frames = (list(map(itemgetter(n), steps)) for n in (1, 2, 3))
    return Hypothesis(tokens, first_frames, last_frames, score)
