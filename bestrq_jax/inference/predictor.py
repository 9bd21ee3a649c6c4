"""Predictions from a task that `bestrq new-task` wrote."""

from typing import Any

from jaxtyping import Array

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.errors import UserError
from bestrq_jax.inference.batching import run_batches
from bestrq_jax.inference.clips import Audio, gather
from bestrq_jax.inference.loading import Loaded
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.supervised import Supervised
from bestrq_jax.training.saved import Saved

_LONGEST_SECONDS = 300


class Predictor(Loaded):
    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)
        assert isinstance(saved.task, Supervised)
        self._task = task = saved.task

        def forward(weights: Weights, audio: Array, samples: Array) -> tuple[Array, Array]:
            return task.forward(saved.model(weights), audio, samples)

        self._forward = jit(forward)

    def predict(
        self,
        audio: Audio,
        *,
        sample_rate: int = SAMPLE_RATE,
        channel: int | None = None,
        root: str | None = None,
    ) -> Any:
        """The task's answer for a file or an array; a list for a list; a dict for a corpus."""
        inputs = gather(audio, sample_rate=sample_rate, channel=channel, root=root)
        most = max(_LONGEST_SECONDS, self.saved.config.data.max_seconds)
        for index, clip in enumerate(inputs.clips):
            if (seconds := clip.samples / SAMPLE_RATE) > most:
                name = inputs.names[index] if inputs.names else f"input {index + 1}"
                raise UserError(
                    f"{name} lasts {seconds:,.0f} s, and the most is {most:g}. Use `bestrq cut`."
                )
        results = run_batches(
            lambda audio, samples: self._forward(self.saved.weights, audio, samples),
            inputs.clips,
            stride=self._task.filterbank.stride,
        )
        answers = {}
        for index, result in results:
            if isinstance(result, BadAudio):
                inputs.leave_out(result)
            else:
                answers[index] = self._task.answer(result[0], int(result[1]))
        return inputs.arrange(answers)
