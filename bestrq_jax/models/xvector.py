"""The x-vector: frame layers, statistics pooling, one vector an utterance, and its classifier."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import Filterbank
from bestrq_jax.audio.normalisation import subtract_mean
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.frame_layer import FrameLayer
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.layers import BatchNorm, Initialiser, Linear

# SpeechBrain adds noise of this mean to the pooled mean, and the second to the deviation.
_MEAN_OFFSET, _DEVIATION_OFFSET = 5e-5, 1e-5


def _pooled_linear(inputs: int, outputs: int, init: Initialiser) -> Linear:
    # Utterances' statistics share most of their size, so 16 bits would drown their differences.
    return Linear(inputs, outputs, xavier=False, dtype=jnp.float32, init=init)


class XVector(nnx.Module):
    def __init__(
        self,
        inputs: int,
        *,
        channels: Sequence[int],
        kernels: Sequence[int],
        dilations: Sequence[int],
        size: int,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        self.dtype = dtype
        sizes = zip(kernels, [inputs, *channels[:-1]], channels, dilations, strict=True)
        self.layers = nnx.List(FrameLayer(*layer, init) for layer in sizes)
        self.output = _pooled_linear(2 * channels[-1], size, init)

    def __call__(
        self, x: Float[Array, "batch time inputs"], frames: Int[Array, " batch"], *, training: bool
    ) -> Float[Array, "batch size"]:
        norm = None
        for layer in self.layers:
            # The first layer, which has no norm below it, is narrow enough to keep in fp32.
            x, moments = layer(x, frames, norm, self.dtype if norm else jnp.float32)
            norm = scale, shift = layer.norm.affine(moments if training else None)
        variance = jnp.square(scale) * moments.squares / jnp.maximum(moments.frames - 1, 1)
        # The root has no gradient at zero, where a silent or a filler row is.
        deviation = jnp.sqrt(jnp.maximum(variance, 1e-20)) + _DEVIATION_OFFSET
        mean = scale * moments.mean + shift + _MEAN_OFFSET
        return self.output(jnp.concatenate([mean, deviation], axis=-1))


class Classifier(nnx.Module):
    def __init__(self, size: int, classes: int, init: Initialiser) -> None:
        self.input_norm, self.hidden_norm = BatchNorm(size), BatchNorm(size)
        self.hidden = _pooled_linear(size, size, init)
        self.output = _pooled_linear(size, classes, init)

    def __call__(
        self, x: Float[Array, "batch size"], real: Bool[Array, " batch"], *, training: bool
    ) -> Float[Array, "batch classes"]:
        """Log-probabilities."""
        x = self.input_norm(jax.nn.leaky_relu(x), real, training=training)
        x = self.hidden_norm(jax.nn.leaky_relu(self.hidden(x)), real, training=training)
        return jax.nn.log_softmax(self.output(x))


class SpeakerModel(nnx.Module):
    """An x-vector over a filterbank, or over a learned mix of a speech encoder's layers."""

    def __init__(
        self,
        *,
        filterbank: Filterbank,
        encoder: dict[str, Any] | None,
        xvector: dict[str, Any],
        classes: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        init = Initialiser(jax.random.bits(rngs.params()))
        self.filterbank = filterbank
        self.encoder = SpeechEncoder(**encoder, dtype=dtype, init=init) if encoder else None
        self.layer_mix = nnx.Param(jnp.zeros(encoder["layers"] + 1)) if encoder else None
        inputs = encoder["width"] if encoder else filterbank.mels
        self.xvector = XVector(inputs, **xvector, dtype=dtype, init=init)
        self.classifier = Classifier(xvector["size"], classes, init)

    def features(
        self, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch time mels"], Int[Array, " batch"]]:
        """Normalised features, and each row's frame count."""
        if self.encoder is not None:
            return self.encoder.features(audio, samples)
        frames = self.filterbank.frames(samples)
        return subtract_mean(self.filterbank(audio, samples), frames), frames

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        real: Bool[Array, " batch"],
        *,
        training: bool = False,
        seed: Seed | None = None,
    ) -> tuple[Float[Array, "batch size"], Float[Array, "batch classes"]]:
        """Each row's vector and log-probabilities. `seed` turns the encoder's dropout on."""
        if self.encoder is not None and self.layer_mix is not None:
            # The speaker is clearest in the lower layers, and the layers differ in scale.
            layers = jax.nn.standardize(self.encoder(features, frames, seed=seed, all_layers=True))
            features = (jax.nn.softmax(self.layer_mix[...])[:, None, None, None] * layers).sum(0)
            frames = self.filterbank.encoded(frames)
        vectors = self.xvector(features, jnp.where(real, frames, 0), training=training)
        return vectors, self.classifier(vectors, real, training=training)
