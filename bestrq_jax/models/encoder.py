"""The speech encoder: from a waveform to one vector for every four or eight feature frames."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.audio.features import Filterbank, length_mask
from bestrq_jax.audio.normalisation import Normaliser
from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.errors import UserError
from bestrq_jax.models.conformer import (
    Chunks,
    Conformer,
    LayerState,
    offline_context,
    stream_context,
)
from bestrq_jax.models.front_end import SUBSAMPLING, FrontEnd, FrontEndState
from bestrq_jax.models.hashing import Seed, dropout, fold
from bestrq_jax.models.layers import Initialiser, Linear


class StreamState(NamedTuple):
    front_end: FrontEndState
    layers: LayerState | None
    remembered: Int[Array, ""]


def make_filterbank(
    *, mels: int, window_ms: float, hop_ms: float, floor: str, subsampling: int = SUBSAMPLING
) -> Filterbank:
    window, hop = (round(ms * SAMPLE_RATE / 1000) for ms in (window_ms, hop_ms))
    return Filterbank(mels, window, hop, fixed_floor=floor == "fixed", subsampling=subsampling)


class SpeechEncoder(nnx.Module):
    def __init__(
        self,
        *,
        mels: int,
        window_ms: float,
        hop_ms: float,
        floor: str,
        normalisation: str,
        conv_channels: tuple[int, int],
        layers: int,
        width: int,
        heads: int,
        ffn: int,
        kernel: int,
        dropout: float,
        subsampling: int = SUBSAMPLING,
        positions: str = "relative",
        remat: bool,
        fused: bool = False,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        check_sizes(mels, width, heads, kernel)
        self.dropout = dropout
        self.filterbank = make_filterbank(
            mels=mels, window_ms=window_ms, hop_ms=hop_ms, floor=floor, subsampling=subsampling
        )
        self.normaliser = Normaliser(mels, fixed=normalisation == "fixed")
        self.front_end = FrontEnd(
            mels=mels, channels=conv_channels, dropout=dropout, dtype=dtype, init=init
        )
        joined = self.front_end.outputs * subsampling // SUBSAMPLING
        self.projection = Linear(joined, width, dtype=dtype, init=init)
        self.conformer = Conformer(
            layers=layers,
            width=width,
            heads=heads,
            ffn=ffn,
            kernel=kernel,
            dropout=dropout,
            rotary=positions == "rotary",
            remat=remat,
            fused=fused,
            dtype=dtype,
            init=init,
        )

    @property
    def causal(self) -> bool:
        """Whether features can be computed before the utterance has ended."""
        return self.normaliser.fixed and self.filterbank.fixed_floor

    def features(
        self, audio: Float[Array, "batch samples"], samples: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch time mels"], Int[Array, " batch"]]:
        """Normalised features, zero-padded to whole encoder frames, and each row's frame count."""
        frames = self.filterbank.frames(samples)
        features = self.normaliser(self.filterbank(audio, samples), frames)
        lacking = -features.shape[1] % self.filterbank.subsampling
        return jnp.pad(features, ((0, 0), (0, lacking), (0, 0))), frames

    def __call__(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        *,
        chunks: Chunks | None = None,
        seed: Seed | None = None,
        skipped: Bool[Array, " layers"] | None = None,
        all_layers: bool = False,
    ) -> Float[Array, "*layers batch encoded width"]:
        """`seed` turns dropout on.

        `all_layers` stacks the first layer's input and every layer's output; the last of them is
        the usual result.
        """
        x, _ = self.front_end(features, frames, fold(seed, 0))
        x = dropout(self._project(x, frames), self.dropout, fold(seed, 1))
        context = offline_context(self.filterbank.encoded(frames), x.shape[1], chunks)
        return self.conformer(
            x, context, seed=fold(seed, 2), skipped=skipped, all_layers=all_layers
        )[0]

    def initial_state(self, batch: int, past: int) -> StreamState:
        """The start of a stream that attends to `past` encoder frames before each chunk."""
        layers = self.conformer.initial_state(batch, past)
        return StreamState(self.front_end.initial_state(batch), layers, jnp.zeros((), jnp.int32))

    def step(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        state: StreamState,
        *,
        all_layers: bool = False,
    ) -> tuple[Float[Array, "*layers batch encoded width"], StreamState]:
        """Encodes a stream's next chunk. Only in the last may `frames` fall short of `time`."""
        assert state.layers is not None
        x, front_end = self.front_end(features, frames, state=state.front_end)
        x = self._project(x, frames)
        time, past = x.shape[1], state.layers.attention.keys.shape[-2]
        context = stream_context(self.filterbank.encoded(frames), time, past, state.remembered)
        x, layers = self.conformer(x, context, state=state.layers, all_layers=all_layers)
        return x, StreamState(front_end, layers, jnp.minimum(state.remembered + time, past))

    def _project(self, x: Float[Array, "batch time/4 outputs"], frames: Array) -> Array:
        """At a subsampling of eight, the front end's frames go in as pairs."""
        if self.filterbank.subsampling > SUBSAMPLING:
            real = length_mask(-(-frames // SUBSAMPLING), x.shape[1])[..., None]
            x = jnp.where(real, x, 0).reshape(len(x), -1, self.projection.kernel.shape[0])
        return self.projection(x)


def check_sizes(mels: int, width: int, heads: int, kernel: int) -> None:
    if width % heads:
        raise UserError(
            f"model.width ({width}) is not a multiple of model.heads ({heads}). Change one of them."
        )
    if width % 2:
        raise UserError(f"model.width ({width}) must be even, for the sines and cosines.")
    if mels % SUBSAMPLING:
        raise UserError(f"model.mels ({mels}) must be a multiple of {SUBSAMPLING}.")
    if kernel % 2 == 0:
        raise UserError(f"model.kernel ({kernel}) must be odd, so that it has a centre.")
