import pytest
from hypothesis import given
from hypothesis import strategies as st

from bestrq_jax.decoding.errors import aligned, error_rates

SENTENCES = st.lists(st.sampled_from(["a", "b", "ab", "C"]), max_size=5).map(" ".join)


def distance(left, right):
    row = list(range(len(right) + 1))
    for i, x in enumerate(left, 1):
        above, row = row, [i]
        for j, y in enumerate(right, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def test_rates_are_over_the_whole_corpus():
    rates = error_rates(["a b c d", "e", "", "f g"], ["a x c", "e", "oh", ""])
    counts = {"words": 7, "substitutions": 1, "deletions": 3, "insertions": 1}
    assert rates == {"wer": 5 / 7, "cer": 8 / 11, **counts}


@given(st.lists(st.tuples(SENTENCES, SENTENCES), max_size=5))
def test_rates_are_edit_distances_in_any_order(pairs):
    def rates(pairs):
        return error_rates((said for said, _ in pairs), (heard for _, heard in pairs))

    assert rates(pairs) == rates(pairs[::-1])
    for name, units in (("wer", str.split), ("cer", list)):
        errors = sum(distance(units(said), units(heard)) for said, heard in pairs)
        assert rates(pairs)[name] == errors / max(1, sum(len(units(said)) for said, _ in pairs))


def test_spacing_and_unicode_form_are_not_errors_but_letter_case_is():
    rates = error_rates([" caf\u00e9\u00a0 noir\r\n"], ["cafe\u0301\tnoir"])
    assert rates["wer"] == rates["cer"] == 0
    assert error_rates(["a b"], ["A b"])["wer"] == 0.5


def test_a_missing_hypothesis_is_not_passed_over():
    with pytest.raises(ValueError):
        error_rates(["a", "b"], ["a"])


def test_rates_equal_speechbrains():
    stats = pytest.importorskip("speechbrain.utils.metric_stats")
    said = ["THE CAT SAT DOWN", "ONE TWO", "A LOT OF IT"]
    heard = ["THE CATS AT DOWN", "ONE TWO THREE", "ALOT IT"]
    for name, split_tokens in (("wer", False), ("cer", True)):
        peer = stats.ErrorRateStats(split_tokens=split_tokens)
        peer.append(list("abc"), [text.split() for text in heard], [text.split() for text in said])
        assert 100 * error_rates(said, heard)[name] == pytest.approx(peer.summarize("error_rate"))


def test_errors_are_marked_under_their_words():
    assert aligned("u1", "so the 日本 cat sat on it", "the 日本 hats sat on it now") == (
        "u1: 3 wrong of 7\n"
        "ref: so the 日本 cat  sat on it *\n"
        "hyp: *  the 日本 hats sat on it now\n"
        "     D           S              I"
    )
    assert aligned("quiet", "", "") == "quiet: 0 wrong of 0\nref:\nhyp:"


def test_a_long_utterance_is_wrapped_and_loses_no_word():
    said = [f"word{index}" for index in range(300)]
    lines = aligned("long", " ".join(said), " ".join(said[1:])).splitlines()
    assert max(map(len, lines)) <= 100
    assert [word for line in lines if line.startswith("ref:") for word in line.split()[1:]] == said
