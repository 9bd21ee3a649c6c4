"""A scorer of CTC prefixes: the probability that the transcript starts with a hypothesis.

The blank shares its index with `END`, which is never part of a prefix: that token is scored as
the end of the sentence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bestrq_jax.audio.features import length_mask
from bestrq_jax.decoding.scorers import END, Number, Scorer, Step, top_k


class Prefix(NamedTuple):
    """The log-probabilities that the first 0, 1, ... frames spell exactly this prefix."""

    token: Int[Array, "batch beam"]
    """Its last."""
    total: Float[Array, "batch beam time+1"]
    on_blank: Float[Array, "batch beam time+1"]


def ctc_prefix(
    logits: Float[Array, "batch time vocabulary"],
    lengths: Int[Array, " batch"],
    beam: int,
    *,
    weight: Number,
    candidates: int | None = None,
) -> Scorer:
    """With `candidates`, only `END` and so many tokens, the best by the scores so far, may follow.

    The state is each hypothesis's parent, so that only the survivors' prefixes are worked out.
    """
    batch, time, vocabulary = logits.shape
    real, is_end = length_mask(lengths, time), jnp.arange(vocabulary) == END
    # Padding is a certain blank, which changes no probability.
    log_probs = jnp.where(real[..., None], jax.nn.log_softmax(logits), jnp.log(is_end))
    probs, by_token = jnp.exp(log_probs), log_probs.mT
    blank = by_token[:, None, END]
    silence = jnp.repeat(_delayed(jnp.cumsum(blank, axis=-1), 0), beam, axis=1)
    empty = Prefix(jnp.full((batch, beam), END), silence, silence)

    def score(now: Step, parent: Prefix) -> tuple[Array, Prefix]:
        emitted = by_token[jnp.arange(batch)[:, None], now.tokens]
        # A token that repeats the last one needs a blank between them.
        repeats = (now.tokens == parent.token)[..., None]
        entering = jnp.where(repeats, parent.on_blank, parent.total)[..., :-1] + emitted
        on_token = _delayed(_accumulate(entering, emitted), -jnp.inf)
        on_blank = _delayed(_accumulate(on_token[..., :-1] + blank, blank), -jnp.inf)
        prefix = Prefix(now.tokens, jnp.logaddexp(on_token, on_blank), on_blank)
        prefix = jax.tree.map(lambda a, b: jnp.where(now.number == 1, a, b), empty, prefix)
        before = jnp.where(now.number == 1, 0, _total(entering))

        after = _followed_by(jnp.where(real[:, None], prefix.total[..., :-1], -jnp.inf), probs)
        again = _total(prefix.on_blank[..., :-1] + emitted)
        after = jnp.where(jnp.arange(vocabulary) == now.tokens[..., None], again, after)
        if candidates is not None and candidates < vocabulary:
            best, _ = top_k(now.scores.reshape(-1, vocabulary), candidates)
            after = jnp.where(now.scores >= best.min(-1).reshape(batch, beam, 1), after, -jnp.inf)
        after = jnp.where(is_end, prefix.total[..., -1:], after)
        return jnp.where(before > -jnp.inf, jnp.minimum(after - before, 0), -jnp.inf), prefix

    return Scorer(weight, empty, score)


def _total(log_probs: Array) -> Array:
    return jax.nn.logsumexp(log_probs, axis=-1, keepdims=True)


def _delayed(x: Array, first: float, steps: int = 1) -> Array:
    return jnp.pad(x, ((0, 0), (0, 0), (steps, 0)), constant_values=first)


def _followed_by(
    ready: Float[Array, "batch beam time"], probs: Float[Array, "batch time vocabulary"]
) -> Float[Array, "batch beam vocabulary"]:
    """The sum over frames for every token at once, as a product.

    Terms below 1e-38 of the largest of `ready` are lost, so a sum is never taken to be less.
    """
    peak = ready.max(-1, keepdims=True)
    scaled = jnp.exp(ready - jnp.where(peak > -jnp.inf, peak, 0))
    sums = jnp.matmul(scaled, probs, precision="highest")
    return peak + jnp.log(jnp.maximum(sums, jnp.finfo(sums.dtype).tiny))


def _accumulate(inflow: Array, decay: Array) -> Float[Array, "batch beam time"]:
    """y[t] = y[t - 1] * decay[t] + inflow[t] in logarithms, by doubling the span at each pass."""
    time = inflow.shape[-1]

    def double(index: Array, spans: tuple[Array, Array]) -> tuple[Array, Array]:
        def earlier(x: Array, first: float) -> Array:
            return lax.dynamic_slice_in_dim(_delayed(x, first, time), time - (1 << index), time, -1)

        inflow, decay = spans
        return jnp.logaddexp(inflow, earlier(inflow, -jnp.inf) + decay), decay + earlier(decay, 0)

    return lax.fori_loop(0, (time - 1).bit_length(), double, (inflow, decay))[0]
