"""Random stretches of noise or speech, and room responses, from a corpus."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bestrq_jax.audio.augment_host import align_response
from bestrq_jax.audio.reading import DURATION_SLACK, SAMPLE_RATE, BadAudio
from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Corpus, Utterance, spread
from bestrq_jax.errors import UserError

SHORT_SAMPLES = 10 * SAMPLE_RATE
CACHED_CLIPS = 400  # At most 256 MB.
_TRIES = 8


class Source:
    """What it returns depends on the generator and the files, never on what was read before."""

    def __init__(self, corpus: Corpus, key: str, channel: int | None, cached: bool) -> None:
        """`key` is the config's name for the corpus. `cached` keeps short clips decoded."""
        self._corpus, self._key, self._channel = corpus, key, channel
        self._short = SHORT_SAMPLES if cached else 0
        self._head = functools.lru_cache(CACHED_CLIPS)(self._read_head)
        self._named: set[str] = set()
        self._lock = threading.Lock()

    def check(self) -> None:
        """Refuses a corpus if nothing in an even sample of it can be used."""
        reason, tried = "it is empty", spread(len(self._corpus))
        for index in tried:
            try:
                self._head(self._corpus[index])
            except BadAudio as error:
                reason = str(error)
            else:
                return
        raise UserError(
            f"None of the {len(tried)} files tried in {self._key} can be used ({reason}). "
            "Replace them, or switch off the augmentation that uses them."
        )

    def stretch(
        self, rng: np.random.Generator, samples: int, besides: Utterance | None = None
    ) -> np.ndarray | None:
        """`samples` from a random place in a random clip, which is looped if it is shorter."""

        def read(clip: Utterance) -> np.ndarray:
            # A listed length may be a little too long, which only a read of the whole forgives.
            spare = clip.samples - samples - DURATION_SLACK
            if clip.samples <= self._short:
                whole = self._head(clip)
            elif spare < 0:
                whole = clip.read(self._channel)
            else:
                return self._part(clip, int(rng.integers(spare, endpoint=True)), samples)
            if len(whole) < samples:
                return np.resize(np.roll(whole, -rng.integers(len(whole))), samples)
            return whole[rng.integers(len(whole) - samples, endpoint=True) :][:samples]

        return self._draw(rng, read, besides)

    def response(self, rng: np.random.Generator, taps: int) -> np.ndarray | None:
        def read(clip: Utterance) -> np.ndarray:
            head = self._head(clip)
            if not head.any():
                raise BadAudio(clip.path, "begins with ten seconds of silence")
            return align_response(head, taps)

        return self._draw(rng, read)

    def _draw(
        self,
        rng: np.random.Generator,
        read: Callable[[Utterance], np.ndarray],
        besides: Utterance | None = None,
    ) -> np.ndarray | None:
        """None if several clips in a row were unreadable or silent."""
        rows = len(self._corpus)
        for _ in range(_TRIES):
            index = int(rng.integers(rows))
            clip = self._corpus[index]
            if rows > 1 and besides and (clip.path, clip.start) == (besides.path, besides.start):
                clip = self._corpus[(index + int(rng.integers(1, rows))) % rows]
            try:
                audio = read(clip)
            except BadAudio as error:
                self._warn_once(error)
            else:
                if audio.any():
                    return audio
        self.check()
        return None

    def _read_head(self, clip: Utterance) -> np.ndarray:
        if clip.samples <= SHORT_SAMPLES:
            audio = clip.read(self._channel)
            if self._short and not audio.any():
                raise BadAudio(clip.path, "is silent")
        else:
            audio = self._part(clip, 0, SHORT_SAMPLES - DURATION_SLACK)
        audio.flags.writeable = False
        return audio

    def _part(self, clip: Utterance, offset: int, samples: int) -> np.ndarray:
        part = replace(clip, start=clip.start + offset, samples=samples, to_end=False)
        return part.read(self._channel)

    def _warn_once(self, error: BadAudio) -> None:
        with self._lock:
            if str(error.path) not in self._named:
                self._named.add(str(error.path))
                warn(f"augmenting without a file of {self._key}, {error}")
