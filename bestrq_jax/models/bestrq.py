"""BEST-RQ: predict the quantizer's codes for spans of features that were replaced with noise."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.front_end import SUBSAMPLING
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.quantizer import Quantizer


class Mask(NamedTuple):
    """The encoder frames to hide. A row's slots past the first `used` are ignored."""

    positions: Int[Array, "batch slots"]
    used: Int[Array, " batch"]
    noise: Float[Array, "batch time mels"]


class BestRQ(nnx.Module):
    def __init__(
        self, *, codes: int, code_size: int, dtype: DTypeLike, rngs: nnx.Rngs, **encoder: Any
    ) -> None:
        init = Initialiser(jax.random.bits(rngs.params()))
        self.encoder = SpeechEncoder(**encoder, dtype=dtype, init=init)
        stacked = SUBSAMPLING * encoder["mels"]
        self.quantizer = Quantizer(stacked, codes=codes, code_size=code_size, init=init)
        self.head = Linear(encoder["width"], codes, xavier=False, dtype=dtype, init=init)

    def features(
        self, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch time mels"], Int[Array, " batch"]]:
        """The encoder's features, after the zero frames that make each row a multiple of four."""
        features, frames = self.encoder.features(audio, samples)
        prepended = -frames % SUBSAMPLING
        # What wraps around to the front is the row's own zero padding.
        return jax.vmap(lambda row, by: jnp.roll(row, by, 0))(
            features, prepended
        ), frames + prepended

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        mask: Mask,
        *,
        chunks: Chunks | None = None,
        seed: Seed | None = None,
        skipped: Bool[Array, " layers"] | None = None,
    ) -> tuple[Float[Array, "batch slots codes"], Int[Array, "batch slots"]]:
        """Logits and targets at the masked frames, the only ones where they are needed."""
        batch, time, _ = features.shape
        rows = jnp.arange(batch)[:, None]
        used = length_mask(mask.used, mask.positions.shape[1])
        hidden = jnp.zeros((batch, time // SUBSAMPLING), bool).at[rows, mask.positions].max(used)
        noisy = jnp.where(jnp.repeat(hidden, SUBSAMPLING, axis=1)[..., None], mask.noise, features)
        encoded = self.encoder(noisy, frames, chunks=chunks, seed=seed, skipped=skipped)
        stacked = features.reshape(batch, time // SUBSAMPLING, -1)
        return self.head(encoded[rows, mask.positions]), self.quantizer(
            stacked[rows, mask.positions]
        )
