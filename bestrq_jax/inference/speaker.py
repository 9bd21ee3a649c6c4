"""What a loaded speaker model can do."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.console import progress, warn
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.inference.batching import run_batches
from bestrq_jax.inference.clips import Audio, Clip, Inputs, gather, gather_named
from bestrq_jax.inference.loading import Loaded, Written, output_folder
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.speaker import SpeakerID
from bestrq_jax.tasks.speaker_scores import unit
from bestrq_jax.training.saved import Saved

_LONGEST_WINDOW_SECONDS = 600
_SPEECHBRAIN_THRESHOLD = 0.25


class Prediction(NamedTuple):
    label: str
    probability: float


class Verdict(NamedTuple):
    score: float
    """The cosine of the two vectors."""
    threshold: float
    same_speaker: bool


class Outputs(NamedTuple):
    vector: Float[np.ndarray, " size"]
    probabilities: Float[np.ndarray, " classes"]


class SpeakerClassifier(Loaded):
    """Each method takes `channel`, `root`, and the `window_seconds` and `batch_seconds` of `run`.

    A file or an array gives one result, and a list of them a list. Folders and manifests give a
    dict by name, without the files that are bad. `sample_rate` is that of the arrays.
    """

    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        assert isinstance(saved.task, SpeakerID)
        self.classes, self.width = saved.task.classes, saved.config.model.emb_dim
        self.threshold = saved.scores.get("threshold")
        """Where validation's pairs had equal error rates. None in an imported run."""
        self._stride = SUBSAMPLING * saved.task.filterbank.hop
        self._compute = jit(self._trace)

    def embed(self, audio: Audio, sample_rate: int = SAMPLE_RATE, **options: Any) -> Any:
        """A float32 vector of shape (width,)."""
        inputs = _gather(audio, sample_rate, options)
        return inputs.arrange({index: each.vector for index, each in self.run(inputs, **options)})

    def classify(self, audio: Audio, sample_rate: int = SAMPLE_RATE, **options: Any) -> Any:
        """The likeliest class, as a `Prediction`."""
        inputs = _gather(audio, sample_rate, options)
        return inputs.arrange(self.classify_inputs(inputs, **options))

    def classify_inputs(self, inputs: Inputs, **options: Any) -> dict[int, Prediction]:
        return {
            index: Prediction(self.classes[probabilities.argmax()], float(probabilities.max()))
            for index, (_, probabilities) in self.run(inputs, **options)
        }

    def verify(
        self,
        first: Audio,
        second: Audio,
        sample_rate: int = SAMPLE_RATE,
        *,
        threshold: float | None = None,
        **options: Any,
    ) -> Verdict:
        """Whether two files or arrays are of one speaker, who need not be among the classes."""
        threshold = self.threshold if threshold is None else threshold
        if threshold is None:
            threshold = _SPEECHBRAIN_THRESHOLD
            warn(
                f"this run fitted no threshold, so SpeechBrain's {threshold} is used. `bestrq"
                " evaluate` finds one, to give as --threshold."
            )
        if not -1 <= threshold <= 1:
            raise UserError(f"the threshold is {threshold}. Give a cosine, from -1 to 1.")
        inputs = _gather([first, second], sample_rate, options)
        if inputs.names is not None:
            raise UserError("verify compares two audio files. For many pairs, evaluate trials.")
        one, other = (unit(outputs.vector) for _, outputs in self.run(inputs, **options))
        score = float(np.clip(one @ other, -1, 1))
        return Verdict(score, threshold, score > threshold)

    def embed_to_folder(
        self,
        audio: Audio,
        out: str | os.PathLike[str],
        *,
        channel: int | None = None,
        root: str | None = None,
        **options: Any,
    ) -> Written:
        """`embed` of files, folders and manifests into `.npy` files."""
        folder, inputs = output_folder(out), gather_named(audio, channel=channel, root=root)
        assert inputs.names is not None
        files = {}
        for index, outputs in self.run(inputs, **options):
            files[index] = folder / f"{inputs.names[index]}.npy"
            with atomic(files[index]) as partial, partial.open("wb") as file:
                np.save(file, outputs.vector)
        return Written(
            [files[index] for index in sorted(files)],
            sum(inputs.clips[index].samples for index in files) / SAMPLE_RATE,
            inputs.left_out + len(inputs.clips) - len(files),
        )

    def run(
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
            window_seconds = min(self.saved.config.data.max_seconds, _LONGEST_WINDOW_SECONDS)
        elif not 1 <= window_seconds <= _LONGEST_WINDOW_SECONDS:
            limit = _LONGEST_WINDOW_SECONDS
            raise UserError(f"window_seconds is {window_seconds}. Give 1 to {limit}.")
        if batch_seconds is not None and not 0 < batch_seconds < np.inf:
            raise UserError(f"batch_seconds is {batch_seconds}. Give a number above 0.")
        cut = [_windows(clip, round(window_seconds * SAMPLE_RATE)) for clip in inputs.clips]
        windows = [window for each in cut for window in each]
        owners = [index for index, each in enumerate(cut) for _ in each]

        def compute(audio: np.ndarray, samples: np.ndarray) -> Any:
            return self._compute(self.saved.weights, audio, samples)

        found = defaultdict(list)
        seconds = np.ceil(sum(clip.samples for clip in inputs.clips) / SAMPLE_RATE)
        results = run_batches(compute, windows, stride=self._stride, batch_seconds=batch_seconds)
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

    def _trace(
        self, weights: Weights, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> Outputs:
        model = self.saved.skeleton.bind(weights)
        vectors, log_probs = model(*model.features(audio, samples), samples > 0)
        return Outputs(vectors, jnp.exp(log_probs))  # type: ignore[arg-type]


def _gather(audio: Audio, sample_rate: int, options: dict[str, Any]) -> Inputs:
    """Takes the options that belong to reading out of `options`."""
    channel, root = options.pop("channel", None), options.pop("root", None)
    return gather(audio, sample_rate=sample_rate, channel=channel, root=root)


def _windows(clip: Clip, longest: int) -> list[Clip]:
    count = -(-clip.samples // longest)
    edges = [clip.samples * part // count for part in range(count + 1)]
    return [clip.part(start, stop) for start, stop in pairwise(edges)]
