"""A user's network on top of either log-mel frames or the speech encoder."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import Filterbank, length_mask
from bestrq_jax.audio.normalisation import Normaliser
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.hashing import Seed


class StackedMels(nnx.Module):
    """In the speech encoder's place: the feature frames of each of its frames, side by side."""

    def __init__(self, filterbank: Filterbank, *, fixed: bool) -> None:
        self.filterbank = filterbank
        self.normaliser = Normaliser(filterbank.mels, fixed=fixed)

    features: Any = SpeechEncoder.features

    def __call__(
        self, features: Float[Array, "rows time mels"], frames: Array, *, seed: Seed | None = None
    ) -> Float[Array, "rows time/4 4*mels"]:
        return features.reshape(len(features), -1, self.filterbank.subsampling * features.shape[-1])


class UnderHead(nnx.Module):
    def __init__(self, encoder: SpeechEncoder | StackedMels, head: Any) -> None:
        self.encoder, self.head = encoder, head

    def __call__(
        self,
        features: Float[Array, "rows time mels"],
        frames: Int[Array, " rows"],
        seed: Seed | None = None,
    ) -> tuple[Float[Array, "rows ..."], Int[Array, " rows"]]:
        """The head's outputs, and the frames that it saw of each row."""
        x = self.encoder(features, frames, seed=seed)
        frames = self.encoder.filterbank.encoded(frames)
        real = length_mask(frames, x.shape[1])[..., None]
        return self.head(jnp.where(real, x, 0), real).astype(jnp.float32), frames
