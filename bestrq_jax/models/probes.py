"""Small classifiers for frozen features, each over a learned weighting of layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.models.hashing import Seed, dropout
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.primitives import gelu

_HIDDEN, _CONTEXT, _DROPOUT = 128, 5, 0.1


class LayerMix(nnx.Module):
    def __init__(self, layers: int) -> None:
        self.logits = nnx.Param(jnp.zeros(layers))

    @property
    def shares(self) -> Float[Array, " layers"]:
        # Scaled, so that the few updates of a probe can move them far.
        return jax.nn.softmax(5 * self.logits[...])

    def __call__(self, x: Float[Array, "batch layers ..."]) -> Float[Array, "batch ..."]:
        return jnp.tensordot(self.shares, x.astype(jnp.float32), (0, 1), precision="highest")


class LabelProbe(nnx.Module):
    """A linear classifier of an utterance's pooled features."""

    def __init__(self, layers: int, inputs: int, classes: int, init: Initialiser) -> None:
        self.mix = LayerMix(layers)
        self.output = Linear(inputs, classes, xavier=False, dtype=jnp.float32, init=init)

    def __call__(
        self, x: Float[Array, "batch layers inputs"], seed: Seed | None = None
    ) -> Float[Array, "batch classes"]:
        return self.output(dropout(self.mix(x), _DROPOUT, seed))


class FrameProbe(nnx.Module):
    """Scores tokens from five neighbouring frames, through two narrow layers."""

    def __init__(self, layers: int, inputs: int, classes: int, init: Initialiser) -> None:
        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, dtype=jnp.float32, init=init)

        self.mix = LayerMix(layers)
        self.narrow = linear(inputs, _HIDDEN)
        self.context = linear(_CONTEXT * _HIDDEN, _HIDDEN)
        self.output = linear(_HIDDEN, classes)

    def __call__(
        self,
        x: Float[Array, "batch layers time inputs"],
        frames: Int[Array, " batch"],
        seed: Seed | None = None,
    ) -> Float[Array, "batch time classes"]:
        time = x.shape[2]
        x = dropout(gelu(self.narrow(self.mix(x))), _DROPOUT, seed)
        x = jnp.where(length_mask(frames, time)[..., None], x, 0)
        x = jnp.pad(x, ((0, 0), (_CONTEXT // 2,) * 2, (0, 0)))
        x = jnp.concatenate([x[:, tap : tap + time] for tap in range(_CONTEXT)], axis=-1)
        return self.output(gelu(self.context(x)))
