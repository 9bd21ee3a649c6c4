import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bestrq_jax.tasks import speaker_scores
from bestrq_jax.tasks.speaker_scores import equal_error_rate, pack, score_records

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


def rate(targets, impostors):
    same = np.arange(len(targets) + len(impostors)) < len(targets)
    return equal_error_rate(np.array([*targets, *impostors]), same)


def record(name, label, likeliest, vector=(1, 0), window=0):
    about = {"id": name, "label": label, "known": True, "window": window}
    return about | {"likeliest": likeliest, "vector": pack(np.array(vector))}


def test_the_eer_is_where_misses_equal_false_alarms():
    found = rate([0.9, 0.8, 0.7, 0.3], [0.6, 0.2, 0.1, 0])
    assert found == pytest.approx({"eer": 0.25, "threshold": 0.45})
    assert rate([1, 1], [1])["eer"] == 0.5 and np.isnan(rate([1, 2], [])["eer"])


@given(SCORES, SCORES)
def test_no_threshold_balances_the_two_errors_better(targets, impostors):
    def errors(threshold):
        return np.less_equal(targets, threshold).mean(), np.greater(impostors, threshold).mean()

    found = rate(targets, impostors)
    missed, accepted = errors(found["threshold"])
    assert found["eer"] == pytest.approx((missed + accepted) / 2)
    best = min(abs(np.subtract(*errors(threshold))) for threshold in range(-6, 6))
    assert abs(missed - accepted) == pytest.approx(best)


def test_the_windows_of_a_long_utterance_are_judged_together():
    windows = [{"b": 0.6, "a": 0.4}, {"a": 0.9, "b": 0.1}, {"b": 0.6, "a": 0.4}]
    records = [record("long", "a", each, window=at) for at, each in enumerate(windows)]
    assert score_records([*records, record("short", "a", {"b": 1})])["error"] == 0.5


def test_a_large_validation_set_is_sampled_with_targets_in_it(monkeypatch):
    monkeypatch.setattr(speaker_scores, "MOST_VECTORS", 8)
    vectors = np.eye(200)
    records = [record(n, f"s{n % 200}", {"s0": 1}, vectors[n % 200]) for n in range(1000)]
    assert len(speaker_scores._sample([[each] for each in records])) == 8
    expected = {"error": 0.995, "eer": 0, "threshold": 0.5, "unknown": 0}
    assert score_records(records) == pytest.approx(expected)
