"""Beam search over an attention decoder, for a whole batch in one compiled loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bestrq_jax.decoding.scorers import END, Number, Scorer, Step, top_k

DecoderStep = Callable[[Int[Array, "batch beam"], Any], tuple[Array, Array, Any]]
"""From the last tokens and a state to logits, attention weights and the next state."""


class Hypotheses(NamedTuple):
    """The best first. A place that no hypothesis took has no tokens and a score of -inf."""

    tokens: Int[Array, "batch n steps"]
    """Without the `END`s around the sentence, and padded with them."""
    peaks: Int[Array, "batch n steps"]
    """The encoder frame that had the most attention for each token."""
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]
    """The mean over steps, of which the closing `END` is one."""
    ended: Bool[Array, "batch n"]
    """False if the search cut the sentence off."""


class _Search(NamedTuple):
    step: Int[Array, ""]
    searching: Bool[Array, " batch"]
    live: Hypotheses
    totals: Float[Array, "batch beam"]
    best: Hypotheses
    accepted: Int[Array, " batch"]
    states: list[Any]


def beam_search(
    decoder: DecoderStep,
    state: Any,
    limits: Int[Array, " batch"],
    *,
    steps: int,
    beam: int,
    n_best: int = 1,
    scorers: Sequence[Scorer] = (),
    weight: Number = 1.0,
    temperature: Number = 1.0,
    end_threshold: Number | None = None,
    max_shift: Number | None = None,
) -> Hypotheses:
    """The `n_best` of the first `beam` hypotheses to end, for each row.

    The arrays of `state` are (batch, beam, ...). A row takes at most its limit of steps, after
    which unfinished hypotheses make up the number; `steps` is at least the largest limit.
    `weight` is the decoder's. A sentence may end only if the decoder's log-probability for that
    exceeds `end_threshold` times its best, and a hypothesis is dropped if its attention peak moves
    further than `max_shift` frames.
    """
    batch, limits = len(limits), jnp.minimum(limits, steps)
    only_falls = jnp.all(jnp.array([weight, *(scorer.weight for scorer in scorers)]) >= 0)

    def score(search: _Search) -> tuple[Array, Array, list[Any]]:
        # In the first step these read the padding.
        last = jnp.maximum(search.step - 1, 0)
        tokens, last_peaks = search.live.tokens[..., last], search.live.peaks[..., last]
        logits, attention, state = decoder(tokens, search.states[0])
        log_probs, peaks = jax.nn.log_softmax(logits / temperature), attention.argmax(-1)
        scores, states = weight * log_probs, [state]
        if max_shift is not None:
            near = (last_peaks - max_shift < peaks) & (peaks <= last_peaks + max_shift)
            scores = jnp.where(near[..., None], scores, -jnp.inf)
        if end_threshold is not None:
            may_end = log_probs[..., END] > end_threshold * log_probs.max(-1)
            allowed = may_end[..., None] | (jnp.arange(logits.shape[-1]) != END)
            scores = jnp.where(allowed, scores, -jnp.inf)
        for scorer, state in zip(scorers, search.states[1:], strict=True):
            extra, state = scorer.score(Step(search.step + 1, tokens, attention, scores), state)
            scores += jnp.where(scorer.weight == 0, 0, scorer.weight * extra)
            states.append(state)
        return scores, peaks, states

    def advance(search: _Search) -> _Search:
        scores, peaks, states = score(search)
        step, totals = search.step + 1, search.totals[..., None] + scores
        totals = jnp.where(jnp.isnan(totals), -jnp.inf, totals)
        totals, chosen = top_k(totals.reshape(batch, -1), beam)
        parents, tokens = jnp.divmod(chosen, scores.shape[-1])
        live, peaks, states = _select((search.live, peaks, states), parents)
        here, ends = jnp.arange(steps) == search.step, tokens == END
        live = Hypotheses(
            jnp.where(here, tokens[..., None], live.tokens),
            jnp.where(here & ~ends[..., None], peaks[..., None], live.peaks),
            step - ends,
            totals / step,
            ends,
        )
        # A row with no way on keeps the hypotheses that it had.
        moved = search.searching & (totals[:, 0] > -jnp.inf)
        best, accepted = _accept(search.best, search.accepted, live, ends & moved[:, None])
        live = live._replace(scores=jnp.where(ends, -jnp.inf, live.scores))
        live = jax.tree.map(lambda new, old: jnp.where(moved, new.T, old.T).T, live, search.live)
        totals = jnp.where(ends, -jnp.inf, totals)
        # At best, a live hypothesis loses nothing more, and spreads its total over every step.
        hopeless = only_falls & (totals.max(-1) / limits <= best.scores[:, -1])
        searching = moved & (step < limits) & (accepted < beam) & ~hopeless
        return _Search(step, searching, live, totals, best, accepted, states)

    first = _nothing(batch, beam, steps)
    first = first._replace(scores=first.scores.at[:, 0].set(0))
    search = _Search(
        step=jnp.zeros((), jnp.int32),
        searching=limits > 0,
        live=first._replace(ended=first.ended.at[:, 0].set(limits == 0)),
        totals=first.scores,
        best=_nothing(batch, n_best, steps),
        accepted=jnp.zeros(batch, jnp.int32),
        states=[state, *(scorer.state for scorer in scorers)],
    )
    search = lax.while_loop(lambda search: search.searching.any(), advance, search)
    return _accept(search.best, search.accepted, search.live, True)[0]


def _nothing(batch: int, count: int, steps: int) -> Hypotheses:
    padding, zeros = jnp.zeros((batch, count, steps), jnp.int32), jnp.zeros((batch, count))
    return Hypotheses(padding + END, padding, padding[..., 0], zeros - jnp.inf, zeros > 0)


def _select(tree: Any, indices: Int[Array, "batch n"]) -> Any:
    rows = jnp.arange(len(indices))[:, None]
    return jax.tree.map(lambda x: x.at[rows, indices].get(mode="promise_in_bounds"), tree)


def _accept(
    best: Hypotheses, accepted: Array, offered: Hypotheses, ready: Array | bool
) -> tuple[Hypotheses, Array]:
    """Takes those of `offered` that are `ready`, in order, until a row has had a beam's worth."""
    ready = ready & (offered.scores > -jnp.inf)
    ready &= accepted[:, None] + jnp.cumsum(ready, axis=-1) <= offered.scores.shape[1]
    offered = offered._replace(scores=jnp.where(ready, offered.scores, -jnp.inf))
    joined = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), best, offered)
    # Ties go to the first, so an empty place is never taken by one that was refused.
    _, order = top_k(joined.scores, best.scores.shape[1])
    return _select(joined, order), accepted + ready.sum(-1)
