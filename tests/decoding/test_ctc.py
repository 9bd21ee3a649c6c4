import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bestrq_jax.decoding.ctc import Greedy, Hypothesis, frames_needed, greedy


def test_greedy_merges_repeats_drops_blanks_and_keeps_the_frames():
    found = greedy(np.array([0, 2, 2, 0, 2, 1, 1, 1, 0]))
    assert found == Hypothesis([2, 2, 1], [1, 4, 5], [2, 4, 7], 0.0)
    assert all(type(value) is int for values in found[:3] for value in values)
    assert greedy(np.zeros(0, int)) == greedy(np.zeros(3, int)) == Hypothesis([], [], [], 0.0)


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=6))
def test_a_stream_gives_the_whole_result_at_every_cut_and_never_changes_an_earlier_one(blocks):
    stream, results = Greedy(), []
    for block in blocks:
        stream.push(np.array(block, int))
        results.append(stream.hypothesis())
    assert results == [greedy(np.array(seen, int)) for seen in itertools.accumulate(blocks)]


def test_frames_needed_is_the_shortest_path_that_spells_the_tokens():
    shortest = {}
    for frames in range(7):
        for path in itertools.product(range(3), repeat=frames):
            shortest.setdefault(tuple(greedy(np.array(path, int)).tokens), frames)
    assert shortest[1, 1] == 3
    assert {tokens: frames_needed(tokens) for tokens in shortest} == shortest
