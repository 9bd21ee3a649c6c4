"""BEST-RQ: predict the quantizer's codes for spans of features that were replaced with noise."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.code_loss import Codes, Heads, Objective, Wanted, code_loss
from bestrq_jax.models.conformer import Chunks
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.quantizer import Quantizer


class Mask(NamedTuple):
    """The encoder frames to hide. A row's slots past the first `used` are ignored."""

    positions: Int[Array, "batch slots"]
    used: Int[Array, " batch"]
    noise: Float[Array, "batch time mels"]

    @property
    def in_use(self) -> Bool[Array, "batch slots"]:
        return length_mask(self.used, self.positions.shape[1])


class BestRQ(nnx.Module):
    def __init__(
        self,
        *,
        codebooks: int,
        codes: int,
        code_size: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        **encoder: Any,
    ) -> None:
        init = Initialiser(jax.random.bits(rngs.params()))
        self.encoder = SpeechEncoder(**encoder, dtype=dtype, init=init)
        self.stack = self.encoder.filterbank.subsampling
        sizes = {"codebooks": codebooks, "codes": codes, "code_size": code_size}
        self.quantizer = Quantizer(self.stack * encoder["mels"], **sizes, init=init)
        outputs = codebooks * codes
        self.head = Linear(encoder["width"], outputs, xavier=False, dtype=dtype, init=init)

    def features(
        self, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch time mels"], Int[Array, " batch"]]:
        """The encoder's features, after the zero frames that fill each row's first stack."""
        features, frames = self.encoder.features(audio, samples)
        prepended = -frames % self.stack
        # What wraps around to the front is the row's own zero padding.
        rolled = jax.vmap(lambda row, by: jnp.roll(row, by, 0))(features, prepended)
        return rolled, frames + prepended

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        mask: Mask,
        *,
        chunks: Chunks | None = None,
        seed: Seed | None = None,
        skipped: Bool[Array, " layers"] | None = None,
    ) -> Float[Array, "batch slots width"]:
        """The encoding of the masked frames, the only ones that are predicted."""
        batch, time, _ = features.shape
        rows = jnp.arange(batch)[:, None]
        hidden = jnp.zeros((batch, time // self.stack), bool)
        hidden = hidden.at[rows, mask.positions].max(mask.in_use)
        noisy = jnp.where(jnp.repeat(hidden, self.stack, axis=1)[..., None], mask.noise, features)
        encoded = self.encoder(noisy, frames, chunks=chunks, seed=seed, skipped=skipped)
        return encoded[rows, mask.positions]

    def loss(
        self,
        encoded: Float[Array, "batch slots width"],
        features: Float[Array, "batch time mels"],
        mask: Mask,
        **kl: float,
    ) -> tuple[Float[Array, ""], Codes]:
        """Summed over the masked frames, whose codes come from `features`. See `Objective`."""
        (batch, slots, width), books = encoded.shape, self.quantizer.count
        stacked = features.reshape(batch, features.shape[1] // self.stack, -1)
        stacked = stacked[jnp.arange(batch)[:, None], mask.positions].reshape(batch * slots, -1)
        assert self.head.bias is not None
        kernels = self.head.kernel[...].reshape(width, books, -1).swapaxes(0, 1)
        return code_loss(
            encoded.reshape(-1, width),
            Heads(kernels, self.head.bias[...].reshape(books, -1)),
            self.quantizer.codebooks(),
            Wanted(stacked, mask.in_use.ravel().astype(jnp.float32)),
            Objective(self.head.dtype, **kl),
        )
