"""A speaker model's vectors and probabilities, for clips of any length."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress
from bestrq_jax.inference.batching import batch_size, run_batches
from bestrq_jax.inference.clips import Clip, Inputs
from bestrq_jax.inference.windows import LONGEST_WINDOW_SECONDS, check_window
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.encoders import filterbank_of
from bestrq_jax.training.saved import Saved

_CALLS_A_BATCH = 4


class Outputs(NamedTuple):
    vector: Float[np.ndarray, " size"]
    probabilities: Float[np.ndarray, " classes"]


class Listener:
    def __init__(self, saved: Saved) -> None:
        self.saved, self._compute = saved, jit(self._trace)
        self._stride = filterbank_of(saved.config).stride

    def __call__(
        self,
        inputs: Inputs,
        *,
        window_seconds: float | None = None,
        batch_seconds: float | None = None,
    ) -> Iterator[tuple[int, Outputs]]:
        """Each good clip's index and outputs, in no set order.

        Audio over `window_seconds`, by default the run's `data.max_seconds`, gives the mean of the
        fewest equal windows that fit, as it does in validation.
        """
        if window_seconds is None:
            window_seconds = min(self.saved.config.data.max_seconds, LONGEST_WINDOW_SECONDS)
        else:
            check_window(window_seconds)
        cut = [_windows(clip, round(window_seconds * SAMPLE_RATE)) for clip in inputs.clips]
        windows = [window for each in cut for window in each]
        owners = [index for index, each in enumerate(cut) for _ in each]

        found = defaultdict(list)
        seconds = np.ceil(sum(clip.samples for clip in inputs.clips) / SAMPLE_RATE)
        results = self._run_batches(windows, batch_size(batch_seconds))
        with progress("listening (seconds of audio)", seconds) as advance:
            for row, result in results:
                advance(windows[row].samples / SAMPLE_RATE)
                found[index := owners[row]].append(result)
                if len(found[index]) < len(cut[index]):
                    continue
                parts = found.pop(index)
                if error := next((part for part in parts if isinstance(part, BadAudio)), None):
                    inputs.leave_out(error)
                else:
                    yield index, jax.tree.map(lambda *each: np.mean(each, axis=0), *parts)

    def _run_batches(self, clips: list[Clip], seconds: float) -> Iterator[tuple[int, Any]]:
        """This model is slow to compile for what it computes, so it plans several calls as one."""

        def compute(audio: np.ndarray, samples: np.ndarray) -> Any:
            rows = min(len(audio), max(1, int(seconds * SAMPLE_RATE) // audio.shape[1]))
            used, filler = max(1, len(np.trim_zeros(samples, "b"))), -len(audio) % rows
            audio, samples = np.pad(audio, ((0, filler), (0, 0))), np.pad(samples, (0, filler))
            parts = (slice(start, start + rows) for start in range(0, used, rows))
            calls = [self._compute(self.saved.weights, audio[at], samples[at]) for at in parts]
            return jax.tree.map(lambda *each: np.concatenate(each), *calls)

        planned = _CALLS_A_BATCH * seconds
        return run_batches(compute, clips, stride=self._stride, batch_seconds=planned)

    def _trace(
        self, weights: Weights, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> Outputs:
        model = self.saved.skeleton.bind(weights)
        vectors, log_probs = model(*model.features(audio, samples), samples > 0)
        return Outputs(vectors, jnp.exp(log_probs))  # type: ignore[arg-type]


def _windows(clip: Clip, longest: int) -> list[Clip]:
    count = -(-clip.samples // longest)
    edges = [clip.samples * part // count for part in range(count + 1)]
    return [clip.part(start, stop) for start, stop in pairwise(edges)]
