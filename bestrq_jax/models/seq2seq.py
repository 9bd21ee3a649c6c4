"""The sequence-to-sequence recogniser: an encoder, an attention decoder and a CTC head."""

from dataclasses import dataclass, field

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.decoding.beam import Hypotheses, beam_search
from bestrq_jax.decoding.ctc_prefix import ctc_prefix
from bestrq_jax.decoding.scorers import Number, coverage, language_model
from bestrq_jax.models.crdnn import CRDNN
from bestrq_jax.models.ctc import start_at_blank
from bestrq_jax.models.decoder import Decoder, DecoderState
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.hashing import Seed, fold, random_normal
from bestrq_jax.models.layers import Initialiser, Linear
from bestrq_jax.models.rnn_lm import LanguageModel

SIZES = ("embedding", "decoder_width", "attention_width", "location_channels", "location_radius")
"""The keyword arguments that shape the weights, besides the encoder and the vocabulary."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Search:
    """The settings of a beam search; by default, those with which SpeechBrain's template tests.

    As an argument of a compiled function, it recompiles only for another `beam` or `n_best`, or
    for a value that changes to or from None, which turns its rule off at no cost.
    """

    beam: int = field(default=80, metadata={"static": True})
    n_best: int = field(default=1, metadata={"static": True})
    temperature: Number = 1.25
    end_threshold: Number | None = 1.5
    max_shift: Number | None = 240
    coverage_weight: Number | None = 1.5
    lm_weight: Number = 0.5
    lm_temperature: Number = 1.25
    ctc_weight: Number | None = None
    """From 0 to 1. The decoder's weight is the rest."""


class Seq2Seq(nnx.Module):
    """The defaults are the sizes of SpeechBrain's template. `seed` turns dropout on."""

    def __init__(
        self,
        *,
        encoder: CRDNN | SpeechEncoder,
        vocabulary: int = 1000,
        embedding: int = 128,
        decoder_width: int = 1024,
        attention_width: int = 1024,
        location_channels: int = 10,
        location_radius: int = 100,
        dropout: float = 0.15,
        blank_share: float = 0.0,
        dtype: DTypeLike,
        init: Initialiser,
    ) -> None:
        encoded = (
            encoder.outputs if isinstance(encoder, CRDNN) else encoder.projection.kernel.shape[1]
        )
        self.encoder = encoder
        self.embedding = nnx.Param(random_normal(init.seed(), (vocabulary, embedding)))
        self.decoder = Decoder(
            inputs=embedding,
            encoded=encoded,
            width=decoder_width,
            attention=attention_width,
            channels=location_channels,
            radius=location_radius,
            dropout=dropout,
            dtype=dtype,
            init=init,
        )
        self.ctc_head = Linear(encoded, vocabulary, xavier=False, dtype=dtype, init=init)
        start_at_blank(self.ctc_head, blank_share)
        self.head = Linear(decoder_width, vocabulary, xavier=False, dtype=dtype, init=init)

    def encode(
        self,
        features: Float[Array, "batch time mels"],
        frames: Int[Array, " batch"],
        *,
        seed: Seed | None = None,
    ) -> tuple[Float[Array, "batch time/4 width"], Int[Array, " batch"]]:
        """Takes what `encoder.features` gives, and adds each row's count of encoded frames.

        Give a filler row no `frames`. With a `seed`, the CRDNN's batch norms train.
        """
        encoder = self.encoder
        count = CRDNN.lengths if isinstance(encoder, CRDNN) else encoder.filterbank.encoded
        return encoder(features, frames, seed=fold(seed, 0)), count(frames)

    def ctc_logits(
        self, encoded: Float[Array, "batch time width"]
    ) -> Float[Array, "batch time vocabulary"]:
        return self.ctc_head(encoded)

    def log_probs(
        self,
        encoded: Float[Array, "batch time width"],
        lengths: Int[Array, " batch"],
        tokens: Int[Array, "batch tokens"],
        *,
        seed: Seed | None = None,
    ) -> Float[Array, "batch tokens vocabulary"]:
        """Of what follows each of `tokens`, which start with `END`. `seed` may be `encode`'s."""
        embedded = self.embedding[...][tokens]
        outputs, _ = self.decoder(embedded, encoded, lengths, seed=fold(seed, 1))
        return jax.nn.log_softmax(self.head(outputs))

    def search(
        self,
        encoded: Float[Array, "batch time width"],
        lengths: Int[Array, " batch"],
        settings: Search,
        lm: LanguageModel | None = None,
    ) -> Hypotheses:
        """A row gives at most one token for each of its encoded frames."""
        (batch, time, _), beam = encoded.shape, settings.beam
        memory = self.decoder.remember(encoded, lengths)

        def step(tokens: Array, state: DecoderState) -> tuple[Array, Array, DecoderState]:
            outputs, state = self.decoder.step(self.embedding[...][tokens], state, memory)
            return self.head(outputs), state.attention, state

        scorers = []
        weight: Number = 1.0
        if lm is not None:
            state = lm.initial_state(batch, beam)
            scorers.append(
                language_model(
                    lm.step, state, weight=settings.lm_weight, temperature=settings.lm_temperature
                )
            )
        if settings.coverage_weight is not None:
            scorers.append(coverage(batch, beam, time, weight=settings.coverage_weight))
        if (share := settings.ctc_weight) is not None:
            logits, weight = self.ctc_logits(encoded), 1 - share
            scorers.append(
                ctc_prefix(logits, lengths, beam, weight=share, candidates=3 * beam // 2)
            )
        return beam_search(
            step,
            self.decoder.start(memory, beam),
            lengths,
            steps=time,
            beam=beam,
            n_best=settings.n_best,
            scorers=scorers,
            weight=weight,
            temperature=settings.temperature,
            end_threshold=settings.end_threshold,
            max_shift=settings.max_shift,
        )
