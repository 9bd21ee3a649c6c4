"""What every loaded recogniser can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.inference.clips import Audio, Clip, Inputs, gather
from bestrq_jax.inference.loading import Loaded
from bestrq_jax.inference.transcripts import Transcript


class Recogniser(Loaded, ABC):
    _adjusted: tuple[dict[str, Any], Any] | None = None

    def transcribe(
        self,
        audio: Audio,
        sample_rate: int = SAMPLE_RATE,
        *,
        channel: int | None = None,
        root: str | None = None,
        **options: Any,
    ) -> Any:
        """A `Transcript`, which is a string with word times.

        A list of files or arrays gives a list. Folders and manifests give a dict by name, without
        the files that are bad. `options` are those of `transcripts`.
        """
        inputs = gather(audio, sample_rate=sample_rate, channel=channel, root=root)
        return inputs.arrange(dict(self.transcribe_inputs(inputs, **options)))

    def transcribe_inputs(self, inputs: Inputs, **options: Any) -> Iterator[tuple[int, Transcript]]:
        """Each readable clip's index and transcript, in no set order."""
        for index, result in self.transcripts(inputs.clips, **options):
            if isinstance(result, BadAudio):
                inputs.leave_out(result)
            else:
                yield index, result

    @abstractmethod
    def transcripts(
        self, clips: Sequence[Clip], **options: Any
    ) -> Iterator[tuple[int, Transcript | BadAudio]]: ...

    def _task(self, settings: dict[str, Any]) -> Any:
        """The last one is kept, as its search can hold a large language model."""
        if self._adjusted is None or self._adjusted[0] != settings:
            self._adjusted = settings, self.saved.task.adjust(settings)
        return self._adjusted[1]
