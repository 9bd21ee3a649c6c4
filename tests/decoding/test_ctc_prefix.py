import itertools
from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.decoding.ctc_prefix import ctc_prefix
from bestrq_jax.decoding.scorers import END, Step
from tests.models.random_weights import quick_jit

TIME, VOCABULARY = 5, 3
SENTENCES = np.array(list(itertools.product([1, 2], repeat=4)))
PREFERENCES = np.array([0.0, -2.0, -1.0])


@partial(quick_jit, static_argnames="candidates")
def changes(logits, length, candidates=None):
    """(step, sentence, next token), for every sentence of four tokens."""
    scorer = ctc_prefix(logits[None], length[None], len(SENTENCES), weight=1, candidates=candidates)
    scores = jnp.broadcast_to(PREFERENCES - (np.arange(3) == END) * 9, (1, len(SENTENCES), 3))

    def step(state, x):
        change, state = scorer.score(Step(x[0], x[1][None], None, scores), state)
        return state, change[0]

    return jax.lax.scan(
        step, scorer.state, (np.arange(1, 6), np.pad(SENTENCES, ((0, 0), (1, 0))).T)
    )[1]


def transcripts(logits):
    """The log-probability of each, summed over every alignment."""
    log_probs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    found = defaultdict(lambda: -np.inf)
    for path in itertools.product(range(VOCABULARY), repeat=len(logits)):
        text = tuple(token for token, _ in itertools.groupby(path) if token != END)
        found[text] = np.logaddexp(found[text], log_probs[range(len(path)), path].sum())
    return found


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, TIME), st.sampled_from([0.1, 2, 12]))
def test_prefix_scores_are_the_sums_over_all_alignments(seed, length, sharpness):
    logits = np.random.default_rng(seed).normal(0, sharpness, (TIME, VOCABULARY))
    found, ours = transcripts(logits[:length]), np.asarray(changes(logits, np.int32(length)))

    def starting(prefix):
        return np.logaddexp.reduce(
            [p for text, p in found.items() if text[: len(prefix)] == prefix]
        )

    assert not np.isnan(ours).any()
    for (index, sentence), step in itertools.product(enumerate(SENTENCES), range(5)):
        prefix = tuple(sentence[:step])
        so_far = sum(ours[earlier, index, token] for earlier, token in enumerate(prefix))
        expected = [found[prefix], starting((*prefix, 1)), starting((*prefix, 2))]
        np.testing.assert_allclose(so_far + ours[step, index], expected, atol=1e-4, rtol=1e-5)


def test_only_the_best_candidates_and_the_end_may_follow():
    logits = np.random.default_rng(0).normal(size=(TIME, VOCABULARY))
    every, best = (np.asarray(changes(logits, np.int32(TIME), count)) for count in (None, 1))
    assert np.isfinite(every[0]).all() and (best[..., 1] == -np.inf).all()
    np.testing.assert_allclose(best[..., [END, 2]], every[..., [END, 2]], atol=1e-5)
