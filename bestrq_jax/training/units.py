"""The words of a run's log: utterances and seconds, or sentences and tokens."""

from typing import NamedTuple

from ml_collections import ConfigDict

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.text import SAMPLES_A_TOKEN


class Units(NamedTuple):
    rows: str
    kind: str
    unit: str
    in_a_second: float
    metric: str
    speed: str
    per_device: str
    longest: str
    """These two are config keys."""

    def length(self, seconds: float, decimals: int = 0) -> str:
        return f"{seconds * self.in_a_second:,.{decimals * (self is AUDIO)}f} {self.unit}"


AUDIO = Units(
    rows="utterances",
    kind="audio",
    unit="s",
    in_a_second=1,
    metric="audio_seconds",
    speed="audio s/s",
    per_device="train.seconds_per_device",
    longest="data.max_seconds",
)
TEXT = Units(
    rows="sentences",
    kind="text",
    unit="tokens",
    in_a_second=SAMPLE_RATE / SAMPLES_A_TOKEN,
    metric="tokens",
    speed="tokens/s",
    per_device="train.tokens_per_device",
    longest="data.max_tokens",
)


def units_of(config: ConfigDict) -> Units:
    """A task reads text if its config bounds rows by tokens."""
    return TEXT if "max_tokens" in config.data else AUDIO
