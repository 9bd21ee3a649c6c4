"""The search, over a decoder that looks its logits and its attention peak up by the prefix."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.decoding.beam import beam_search
from bestrq_jax.decoding.scorers import END, coverage, language_model
from tests.models.random_weights import quick_jit

VOCABULARY, PREFIXES, TIME, ROWS = 3, 101, 750, 2
STEPS_TAKEN = []


def extended(code, token):
    return (VOCABULARY * code + token) % PREFIXES


@partial(quick_jit, static_argnames=("beam", "n_best"))
def compiled(logits, peaks, lm, limits, rules, beam, n_best):
    rows, start = jnp.arange(ROWS)[:, None], jnp.zeros((ROWS, beam), int)

    def decoder(tokens, code):
        jax.debug.callback(lambda: STEPS_TAKEN.append(1))
        code = extended(code, tokens)
        return logits[rows, code], jax.nn.one_hot(peaks[rows, code], TIME), code

    def lm_step(tokens, code):
        return lm[extended(code, tokens)], extended(code, tokens)

    scorers = [
        language_model(lm_step, start, weight=rules.pop("lm"), temperature=2.0),
        coverage(ROWS, beam, TIME, weight=rules.pop("coverage")),
    ]
    sizes = {"steps": TIME, "beam": beam, "n_best": n_best}
    return beam_search(decoder, start, limits, scorers=scorers, **sizes, **rules)


def tables(seed):
    rng = np.random.default_rng(seed)
    logits, lm = rng.normal(0, 2, (ROWS, PREFIXES, VOCABULARY)), rng.normal(size=(PREFIXES, 3))
    return logits, rng.integers(0, 4, (ROWS, PREFIXES)), lm


def search(tables, limits, beam=2, n_best=1, **rules):
    off = {"lm": 0.0, "coverage": 0.0, "temperature": 1.0, "end_threshold": 1e9, "max_shift": TIME}
    STEPS_TAKEN.clear()
    found = jax.device_get(compiled(*tables, np.array(limits), off | rules, beam, n_best))
    jax.effects_barrier()
    return found


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def exhaustive(logits, peaks, lm, limit):
    """(score, tokens, peaks, ended) of every sentence, the best first."""
    ended = [(*s, END) for n in range(limit) for s in itertools.product([1, 2], repeat=n)]
    for sentence in [*ended, *itertools.product([1, 2], repeat=limit)]:
        code, total, visited = 0, 0, []
        for step, token in enumerate(sentence, 1):
            visited.append(peaks[code])
            total += (
                log_softmax(logits[code] / 1.25)[token] + 0.5 * log_softmax(lm[code] / 2)[token]
            )
            total -= 1.5 * np.maximum(np.bincount(visited) - 0.5, 0).sum() / step
            code = extended(code, token)
        spoken = [token for token in sentence if token != END]
        yield total / len(sentence), spoken, visited[: len(spoken)], sentence[-1] == END


@settings(max_examples=20)
@given(st.integers(0, 999), st.tuples(st.integers(2, 4), st.integers(2, 4)))
def test_a_wide_beam_equals_exhaustive_search(seed, limits):
    logits, peaks, lm = drawn = tables(seed)
    found = search(drawn, limits, beam=32, n_best=3, lm=0.5, coverage=1.5, temperature=1.25)
    for row, limit in enumerate(limits):
        best = sorted(exhaustive(logits[row], peaks[row], lm, limit), reverse=True)[:3]
        for place, (score, tokens, visited, ended) in enumerate(best):
            ours = jax.tree.map(lambda x: x[row, place], found)  # noqa: B023
            assert ours.scores == pytest.approx(score, abs=1e-5) and ours.ended == ended
            assert list(ours.tokens[: ours.lengths]) == tokens
            assert list(ours.peaks[: ours.lengths]) == visited
            assert not ours.tokens[ours.lengths :].any()


@pytest.mark.parametrize("seed", range(5))
def test_a_short_utterance_gives_the_same_alone_and_beside_thirty_seconds(seed):
    drawn = tables(seed)
    drawn[0][0, :, END] -= 2
    drawn[0][1, :, END] = -99
    alone, beside = (search(drawn, [9, other], lm=0.5, coverage=1.5) for other in (0, TIME))
    assert beside.lengths[1, 0] == TIME
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[0], b[0]), alone, beside)


def test_a_decoder_that_never_ends_stops_at_each_rows_limit_and_is_flagged():
    drawn = tables(0)
    drawn[0][:] = [-99, 0, 5]
    found = search(drawn, [3, 7])
    assert found.lengths.tolist() == [[3], [7]] and not found.ended.any()
    assert found.tokens[:, 0].sum(-1).tolist() == [2 * 3, 2 * 7]


def test_filler_rows_end_at_once():
    found = search(tables(0), [0, 0])
    assert not STEPS_TAKEN and found.ended.all() and not found.lengths.any()


def test_a_sentence_ends_only_where_that_is_nearly_the_best_choice():
    drawn = tables(0)
    drawn[0][:] = np.log([[[0.4, 0.5, 0.1]], [[0.35, 0.6, 0.05]]])
    found = search(drawn, [5, 5], end_threshold=1.5)
    assert found.ended.tolist() == [[True], [False]]


def test_attention_may_not_jump_and_a_row_with_no_way_on_keeps_what_it_had():
    logits, peaks, _ = drawn = tables(0)
    logits[:], peaks[:] = [-99, 0, 5], 3
    peaks[0, 2] = 7
    peaks[1, 4:] = 7
    found = search(drawn, [3, 9], max_shift=3)
    assert found.tokens[0, 0, :3].tolist() == [1, 2, 2]
    assert found.tokens[1, 0, :3].tolist() == [2, 2, END] and not found.ended[1, 0]
    assert search(drawn, [3, 9], max_shift=5).tokens[0, 0, :3].tolist() == [2, 2, 2]


def test_the_search_stops_once_nothing_can_overtake_the_best():
    logits, _, _ = drawn = tables(0)
    logits[:] = [-99, 0, 0]
    logits[:, 0] = [9, 0, 0]
    found = search(drawn, [100, 100])
    assert len(STEPS_TAKEN) == 1 and found.ended.all() and not found.lengths.any()


def test_the_search_stops_once_a_beams_worth_has_ended():
    drawn = tables(0)
    drawn[0][:] = [0, 0.1, -9]
    assert search(drawn, [100, 100]).ended.all() and len(STEPS_TAKEN) == 2


def test_logits_that_are_not_numbers_give_a_flagged_empty_result_for_their_row_only():
    drawn = tables(0)
    clean = search(drawn, [5, 5])
    drawn[0][1] = np.nan
    found = search(drawn, [5, 5])
    assert found.lengths[1] == 0 and not found.ended[1] and found.scores[0] == clean.scores[0]
