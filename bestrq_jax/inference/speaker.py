"""What a loaded speaker model can do."""

import os
from typing import Any, NamedTuple

import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.console import warn
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.inference.clips import Audio, Inputs, gather, gather_named
from bestrq_jax.inference.loading import Loaded, Written, output_folder, write_each
from bestrq_jax.inference.speaker_outputs import Listener, Outputs
from bestrq_jax.tasks.speaker import SpeakerID
from bestrq_jax.tasks.speaker_scores import unit
from bestrq_jax.training.saved import Saved

_SPEECHBRAIN_THRESHOLD = 0.25


class Prediction(NamedTuple):
    label: str
    probability: float


class Verdict(NamedTuple):
    score: float
    """The cosine of the two vectors."""
    threshold: float
    same_speaker: bool


class SpeakerClassifier(Loaded):
    """Each method takes `channel`, `root`, `window_seconds` and `batch_seconds`.

    A file or an array gives one result, and a list of them a list. Folders and manifests give a
    dict by name, without the files that are bad. `sample_rate` is that of the arrays.
    """

    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        assert isinstance(saved.task, SpeakerID)
        self.classes, self.width = saved.task.classes, saved.config.model.emb_dim
        self.threshold = saved.scores.get("threshold")
        """Where validation's pairs had equal error rates. None in an imported run."""
        self.outputs = Listener(saved)

    def embed(self, audio: Audio, sample_rate: int = SAMPLE_RATE, **options: Any) -> Any:
        """A float32 vector of shape (width,)."""
        inputs = _gather(audio, sample_rate, options)
        found = self.outputs(inputs, **options)
        return inputs.arrange({index: each.vector for index, each in found})

    def classify(self, audio: Audio, sample_rate: int = SAMPLE_RATE, **options: Any) -> Any:
        """The likeliest class, as a `Prediction`."""
        inputs = _gather(audio, sample_rate, options)
        return inputs.arrange(self.classify_inputs(inputs, **options))

    def classify_inputs(self, inputs: Inputs, **options: Any) -> dict[int, Prediction]:
        return {
            index: Prediction(self.classes[probabilities.argmax()], float(probabilities.max()))
            for index, (_, probabilities) in self.outputs(inputs, **options)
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
        one, other = (unit(outputs.vector) for _, outputs in self.outputs(inputs, **options))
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
        paths = [folder / f"{name}.npy" for name in inputs.names]

        def write(index: int, outputs: Outputs) -> None:
            with atomic(paths[index]) as partial, partial.open("wb") as file:
                np.save(file, outputs.vector)

        return write_each(inputs, paths, self.outputs(inputs, **options), write)


def _gather(audio: Audio, sample_rate: int, options: dict[str, Any]) -> Inputs:
    """Takes the options that belong to reading out of `options`."""
    channel, root = options.pop("channel", None), options.pop("root", None)
    return gather(audio, sample_rate=sample_rate, channel=channel, root=root)
