"""A recogniser that scores every token at each encoder frame, and its loss."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, LayerNorm, Linear


def start_at_blank(output: Linear, share: float) -> None:
    """Gives the blank about that probability, or the first updates bend the whole encoder to it."""
    if share and (bias := output.bias) is not None:
        bias[...] = bias[...].at[0].set(math.log((bias.size - 1) * share / (1 - share)))


class Head(nnx.Module):
    def __init__(
        self,
        inputs: int,
        *,
        layers: int,
        width: int,
        dropout: float,
        tokens: int,
        blank_share: float,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        self.dropout = dropout
        self.linears = nnx.List(
            Linear(width if index else inputs, width, xavier=False, dtype=dtype, init=init)
            for index in range(layers)
        )
        self.norms = nnx.List(LayerNorm(width) for _ in range(layers))
        self.output = Linear(width, tokens, xavier=False, dtype=dtype, init=init)
        start_at_blank(self.output, blank_share)

    def __call__(
        self, x: Float[Array, "*frames inputs"], seed: Seed | None = None
    ) -> Float[Array, "*frames tokens"]:
        """Log-probabilities."""
        for index, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            if index:
                x = dropout(x, self.dropout, fold(seed, index))
            x = jax.nn.leaky_relu(norm(linear(x)))
        return jax.nn.log_softmax(self.output(x))


class CTCModel(nnx.Module):
    def __init__(
        self, *, encoder: dict[str, Any], head: dict[str, Any], dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        init = Initialiser(jax.random.bits(rngs.params()))
        self.encoder = SpeechEncoder(**encoder, dtype=dtype, init=init)
        self.head = Head(encoder["width"], **head, dtype=dtype, init=init)


def ctc_loss(
    logits: Float[Array, "batch time tokens"],
    frames: Int[Array, " batch"],
    labels: Int[Array, "batch slots"],
    lengths: Int[Array, " batch"],
) -> tuple[Float[Array, " batch"], Bool[Array, " batch"]]:
    """Each row's negative log-likelihood, and whether it has the frames for its labels.

    One that has not, or that has no labels, gets zero and no gradient. The blank is id 0.
    """
    used = length_mask(lengths, labels.shape[1])
    repeats = (used[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    possible = (lengths > 0) & (lengths <= labels.shape[1]) & (lengths + repeats <= frames)
    real = length_mask(frames, logits.shape[1])
    # Optax picks the labels' scores with a product, which TF32 would round.
    with jax.default_matmul_precision("highest"):
        losses = optax.ctc_loss(logits, 1.0 - real, labels, 1.0 - used)
    return jnp.where(possible, losses, 0), possible
