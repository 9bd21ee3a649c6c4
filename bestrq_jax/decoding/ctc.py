"""Greedy CTC decoding, whole or in blocks. The blank is id 0."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Hypothesis(NamedTuple):
    """Tokens, the first and last frame of each (both included), and a log score."""

    tokens: list[int]
    first_frames: list[int]
    last_frames: list[int]
    score: float


class Greedy:
    """Decodes frames as they arrive. How they are cut into blocks makes no difference."""

    def __init__(self) -> None:
        self._so_far = Hypothesis([], [], [], 0.0)
        self._frames = 0
        self._previous = 0

    def push(self, best: Int[np.ndarray, " frames"]) -> list[int]:
        """Takes the likeliest token of each further frame, and gives the tokens that are new."""
        tokens, first_frames, last_frames, _ = self._so_far
        known = len(tokens)
        for frame, token in enumerate(np.asarray(best).tolist(), self._frames):
            if token and token == self._previous:
                last_frames[-1] = frame
            elif token:
                tokens.append(token)
                first_frames.append(frame)
                last_frames.append(frame)
            self._previous = token
        self._frames += len(best)
        return tokens[known:]

    def hypothesis(self) -> Hypothesis:
        """Gives what has been decoded so far, which later blocks leave as it is."""
        tokens, first_frames, last_frames, score = self._so_far
        return Hypothesis(tokens.copy(), first_frames.copy(), last_frames.copy(), score)


def greedy(best: Int[np.ndarray, " frames"]) -> Hypothesis:
    """Merges the repeats among each frame's likeliest token, and drops the blanks."""
    decoder = Greedy()
    decoder.push(best)
    return decoder.hypothesis()


def frames_needed(tokens: Sequence[int]) -> int:
    """Counts the fewest frames that can spell `tokens`: a repeat needs a blank between."""
    return len(tokens) + sum(int(left == right) for left, right in pairwise(tokens))
