"""Augmentation for every task: drawn on the host for each row, and applied on the device."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from bestrq_jax.audio import augment_waveforms as waves
from bestrq_jax.audio.augment_features import across, shift, warp
from bestrq_jax.audio.augment_host import change_speed, samples_at_speed, through_codec
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.augment_draws import blank_draws, check_options, draw
from bestrq_jax.tasks.augment_sources import Source

Arrays = dict[str, np.ndarray]
Batch = Mapping[str, Array]
Audio = Float[Array, "rows samples"]
Operations = dict[str, Callable[..., Any]]

_ON_HOST = ("speed", "codec")
# These also return the gain that the speech has in their result.
_CORRUPTIONS: Operations = {
    "reverb": waves.reverberate,
    "babble": waves.add_noise,
    "noise": waves.add_noise,
}
_DISTORTIONS: Operations = {
    "drop_freq": waves.drop_bands,
    "drop_chunk": waves.drop_spans,
    "clip": waves.clip,
    "amplitude": waves.set_peak,
    "bit_depth": waves.reduce_depth,
}
_ON_FEATURES: Operations = {
    "time_shift": shift,
    "freq_shift": across(shift),
    "time_warp": warp,
    "freq_warp": across(warp),
    "time_drop": waves.drop_spans,
    "freq_drop": across(waves.drop_spans),
}
OPERATIONS = (*_ON_HOST, *_CORRUPTIONS, *_DISTORTIONS, *_ON_FEATURES)
"""The switches, in the order in which they apply."""

# The key in `data` that an operation needs, and its folder in the `rirs-noises` download.
_NEEDS = {"noise": ("noise", "pointsource_noises"), "reverb": ("rir", "simulated_rirs")}
_APPLIED, _COPY, _COPY_SAMPLES = "augment.applied", "augment.copy", "augment.copy_samples"


class Augmenter:
    def __init__(self, config: ConfigDict) -> None:
        check_options(config)
        self._options, self._channel = config.augment, config.data.channel
        wanted = [name for name in OPERATIONS if self._options[name]]
        self._lacking = [n for n in wanted if n in _NEEDS and config.data[_NEEDS[n][0]] is None]
        self.active = [n for n in wanted if n not in self._lacking and self._options.probability]
        self.doubles = bool(self._options.keep_originals and self.active)
        """Whether training sees each row twice."""
        self._on_device = [name for name in self.active if name not in _ON_HOST]
        self._separate_copy = self.doubles and self._on_device != self.active
        self._sources: dict[str, Source] = {}

    def notes(self) -> list[str]:
        """A line for each operation that is switched on, but has no audio to work with."""
        return [
            f"Training without augment.{name}, as data.{key} is not set. For it, run `bestrq "
            f"download rirs-noises --out DIR` and add --config.data.{key}=DIR/RIRS_NOISES/{folder}"
            for name in self._lacking
            for key, folder in [_NEEDS[name]]
        ]

    def use(self, corpora: Mapping[str, Corpus]) -> None:
        """Takes the "train" corpus and, where they are configured, "noise" and "rir"."""
        # The mean of a response's channels would be a comb filter that no microphone heard.
        reading = (
            ("babble", "train", self._channel),
            ("noise", "noise", None),
            ("reverb", "rir", 0),
        )
        for name, key, channel in reading:
            if name in self.active:
                self._sources[name] = Source(corpora[key], f"data.{key}", channel, key != "train")
                self._sources[name].check()

    def room(self, samples: int) -> int:
        """The longest that `samples` can become."""
        slowest = min(100, *self._options.speeds) if "speed" in self.active else 100
        return samples_at_speed(samples, slowest)

    def blank(self, room: int) -> Arrays:
        row: Arrays = {"audio": np.zeros(room, np.float32), "samples": np.zeros((), np.int32)}
        if self._separate_copy:
            row |= {_COPY: row["audio"].copy(), _COPY_SAMPLES: row["samples"].copy()}
        if self._on_device:
            row[_APPLIED] = np.zeros(len(self._on_device), bool)
        for name in self._on_device:
            row |= _named(name, blank_draws(name, self._options, room))
        return row

    def load(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> Arrays:
        return self.example(utterance.read(self._channel), rng, training, utterance)

    def example(
        self,
        audio: np.ndarray,
        rng: np.random.Generator,
        training: bool,
        utterance: Utterance | None = None,
    ) -> Arrays:
        """Arrays to write over the start of a blank's. `utterance` is never its own babble."""
        row: Arrays = {"audio": audio, "samples": np.array(len(audio), np.int32)}
        if not (training and self.active):
            return row
        chosen = self._choose(rng)
        if "speed" in chosen:
            audio = change_speed(audio, int(chosen["speed"].choice(self._options.speeds)))
        if "codec" in chosen:
            audio = through_codec(audio, chosen["codec"].choice(self._options.codecs))
        keys = (_COPY, _COPY_SAMPLES) if self._separate_copy else ("audio", "samples")
        row |= zip(keys, (audio, np.array(len(audio), np.int32)), strict=True)
        if self._on_device:
            row[_APPLIED] = np.zeros(len(self._on_device), bool)
        for index, name in enumerate(self._on_device):
            if name in chosen:
                source = self._sources.get(name)
                draws = draw(name, self._options, chosen[name], len(audio), source, utterance)
                row[_APPLIED][index] = draws is not None
                row |= _named(name, draws or ())
        return row

    def _choose(self, rng: np.random.Generator) -> dict[str, np.random.Generator]:
        """A generator for each operation that applies, so that none changes another's draws."""
        seed, names = int(rng.integers(2**63)), self.active
        chooser = np.random.default_rng([seed, len(OPERATIONS)])
        if chooser.random() >= self._options.probability:
            return {}
        if self._options.pick:
            kinds = ([n for n in names if (n in _ON_FEATURES) == late] for late in (False, True))
            names = [
                str(name)
                for kind in filter(None, kinds)
                for name in chooser.permutation(kind)[: chooser.integers(len(kind)) + 1]
            ]
        return {name: np.random.default_rng([seed, OPERATIONS.index(name)]) for name in names}

    def waveforms(self, batch: Batch, training: bool) -> tuple[Audio, Int[Array, " rows"]]:
        """The audio and its lengths: if `doubles`, the originals and then their copies."""
        originals = batch["audio"], batch["samples"]
        if not training:
            return originals
        audio, samples = (batch[_COPY], batch[_COPY_SAMPLES]) if self._separate_copy else originals
        audio, _ = self._run(_CORRUPTIONS | _DISTORTIONS, audio, samples, batch)
        if not self.doubles:
            return audio, samples
        return jnp.concatenate([originals[0], audio]), jnp.concatenate([originals[1], samples])

    def repeat(self, x: Array, training: bool) -> Array:
        """Labels to match the rows of `waveforms`."""
        return jnp.concatenate([x, x]) if training and self.doubles else x

    def features(
        self,
        features: Float[Array, "rows time mels"],
        frames: Int[Array, " rows"],
        batch: Batch,
        training: bool,
    ) -> Float[Array, "rows time mels"]:
        """Takes the normalised features of `waveforms`, so that a dropped span is their mean."""
        if not training or _ON_FEATURES.keys().isdisjoint(self.active):
            return features
        kept = len(features) // 2 if self.doubles else 0
        changed, _ = self._run(_ON_FEATURES, features[kept:], frames[kept:], batch)
        return jnp.concatenate([features[:kept], jax.vmap(waves.trim)(changed, frames[kept:])])

    def corrupt(self, batch: Batch) -> tuple[Audio, Audio]:
        """The rows with reverb, babble and noise, and the dry speech as it lies within them."""
        if self.doubles:
            raise UserError(
                "augment.keep_originals does not apply to enhancement. Set it to false."
            )
        noisy, gain = self._run(_CORRUPTIONS, batch["audio"], batch["samples"], batch)
        return noisy, batch["audio"] * gain

    def _run(
        self, operations: Operations, rows: Array, lengths: Array, batch: Batch
    ) -> tuple[Array, Array | float]:
        """Applies each active operation to the rows that drew it. Also gives the speech's gain."""
        gain: Array | float = 1.0
        for index, name in enumerate(self._on_device):
            if name in operations:
                draws = [batch[key] for key in sorted(batch) if key.startswith(f"augment.{name}.")]
                applied = batch[_APPLIED][:, index].reshape(-1, *[1] * (rows.ndim - 1))
                result = jax.vmap(operations[name])(rows, lengths, *draws)
                if name in _CORRUPTIONS:
                    result, share = result
                    gain *= jnp.where(applied, share[:, None], 1)
                rows = jnp.where(applied, result, rows)
        return rows, gain


def _named(name: str, draws: tuple[np.ndarray, ...]) -> Arrays:
    return {f"augment.{name}.{place}": value for place, value in enumerate(draws)}
