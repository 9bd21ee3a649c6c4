import itertools
import math
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.ctc_beam import ours, posteriors, sample_texts, speechbrains, write_arpa
from bestrq_jax.data.tokenizer import Characters, characters, train_sentencepiece
from bestrq_jax.decoding.ctc import Hypothesis, greedy
from bestrq_jax.decoding.ctc_beam import BeamSearch
from bestrq_jax.errors import UserError

TEXTS = sample_texts()
SHORT_TEXTS = ["a b ab", "ab ab a", "b a a", "ba b"]
LETTERS = characters(["ab"])
TINY = {
    "characters": LETTERS,
    "pieces": train_sentencepiece(["ab ab a", "ab b"], size=6, kind="bpe"),
    "inner spaces": Characters(["<blank>", "a", "b ", "a b"]),
}
UNPRUNED = {
    "beam": 10**6,
    "beam_prune": -math.inf,
    "token_prune": -math.inf,
    "prune_history": False,
}


@pytest.fixture(scope="module", params=["alone", "ngram"])
def arpa(request, tmp_path_factory):
    if request.param == "alone":
        return None
    pytest.importorskip("kenlm")
    texts = TEXTS[2:] + SHORT_TEXTS
    return write_arpa(texts, tmp_path_factory.mktemp("ngram") / "model.arpa")


@pytest.fixture(scope="module", params=["characters", "pieces"])
def tokenizer(request):
    if request.param == "characters":
        return characters(TEXTS)
    return train_sentencepiece(TEXTS, size=100, kind="unigram")


def noisy(tokenizer, seed, margin=4.0, words=5):
    text = " ".join(TEXTS[seed].split()[:words])
    return posteriors(tokenizer.encode(text), tokenizer.size, margin, seed)


@pytest.mark.parametrize("kind", TINY)
def test_without_pruning_every_text_has_its_exhaustive_score(kind, arpa, tmp_path):
    tokenizer = TINY[kind]
    arpa = arpa and write_arpa(SHORT_TEXTS, tmp_path / "short.arpa")
    searcher = BeamSearch(tokenizer, ngram=arpa, alpha=0.3, beta=0.7, **UNPRUNED)
    model = arpa and pytest.importorskip("kenlm").Model(str(arpa))

    def word_scores(text):
        scores = model.full_scores(text, eos=False) if model else ()
        return sum(0.3 * math.log(10) * (log10 - 10 * oov) + 0.7 for log10, _, oov in scores)

    @settings(max_examples=20)
    @given(st.integers(0, 6 if tokenizer.size < 5 else 4), st.integers(0, 1000))
    def check(frames, seed):
        probs = np.random.default_rng(seed).dirichlet(np.ones(tokenizer.size), frames)
        rows, totals = probs.tolist(), defaultdict(float)
        for path in itertools.product(range(tokenizer.size), repeat=frames):
            text = tokenizer.decode(token for token, _ in itertools.groupby(path))
            totals[text] += math.prod(row[token] for row, token in zip(rows, path, strict=True))
        found = searcher.search(np.log(probs), 10**6)
        scores = [hypothesis.score for hypothesis in found]
        assert scores == sorted(scores, reverse=True) and len(found) == len(totals)
        assert {tokenizer.decode(each.tokens): each.score for each in found} == pytest.approx(
            {text: math.log(total) + word_scores(text) for text, total in totals.items()}, abs=1e-6
        )

    check()


def test_the_likeliest_text_beats_the_likeliest_path():
    with np.errstate(divide="ignore"):
        log_probs = np.log([[0.6, 0, 0.4, 0]] * 2)
    assert greedy(log_probs.argmax(1)).tokens == []
    best, second = BeamSearch(LETTERS).search(log_probs)
    assert (best.tokens, second.tokens) == ([2], [])
    assert (best.score, second.score) == pytest.approx((math.log(0.64), math.log(0.36)))


def test_no_frames_give_the_empty_text():
    assert BeamSearch(LETTERS).search(np.zeros((0, 4))) == [Hypothesis([], [], [], 0.0)]


def test_clear_tokens_keep_their_frames(tokenizer, arpa):
    log_probs = noisy(tokenizer, 3, margin=6.0, words=30)
    best = BeamSearch(tokenizer, ngram=arpa, token_prune=-15).search(log_probs)[0]
    assert best[:3] == greedy(log_probs.argmax(1))[:3]


def test_every_hypothesis_is_a_possible_path(tokenizer, arpa):
    log_probs = noisy(tokenizer, 0, margin=3.5)
    found = BeamSearch(tokenizer, ngram=arpa, beam=30, prune_history=False).search(log_probs)
    assert len(found) > 1
    for hypothesis in found:
        path = np.zeros(len(log_probs), int)
        for token, first, last in zip(*hypothesis[:3], strict=True):
            path[first : last + 1] = token
        assert greedy(path)[:3] == hypothesis[:3]


def test_blocks_and_threads_change_nothing(tokenizer, arpa):
    searcher = BeamSearch(tokenizer, ngram=arpa, beam=8)
    log_probs = np.concatenate([noisy(tokenizer, seed, 4.5, words=12) for seed in range(6)])
    assert len(log_probs) > 256

    def in_blocks(seed):
        search = searcher.start()
        cuts = np.sort(np.random.default_rng(seed).integers(0, len(log_probs), 40 * seed))
        for block in np.split(log_probs, cuts):
            search.push(block)
            search.finish()
        return search.finish()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(in_blocks, range(3))) == 3 * [searcher.search(log_probs)]


@pytest.mark.parametrize("text", ["ab b a " * 20, "ab" * 70], ids=["words", "no spaces"])
def test_a_long_search_holds_little_more_than_its_transcript(text, arpa):
    search = BeamSearch(LETTERS, ngram=arpa, beam=3).start()
    blocks = [posteriors(LETTERS.encode(text), 4, 2.0, seed) for seed in range(6)]
    # The n-gram model's cache has a bound of its own.
    forget = search._settings.ngram.unfinished.cache_clear if arpa else lambda: None
    tracemalloc.start()
    try:
        for block in blocks:
            search.push(block)
        forget()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 250 * len(search.finish()[0].tokens)


def test_a_text_without_spaces_comes_out_whole():
    tokens = LETTERS.encode("abb" * 200)
    assert BeamSearch(LETTERS).search(posteriors(tokens, 4, 5.0, 0))[0].tokens == tokens


def test_transcripts_equal_speechbrains(tokenizer, arpa):
    pytest.importorskip("speechbrain")
    if arpa:
        pytest.importorskip("pygtrie")
    arrays = [noisy(tokenizer, seed, margin=4.0, words=3) for seed in range(4)]
    texts = list(map(ours(tokenizer, arpa), arrays))
    assert texts == list(map(speechbrains(tokenizer, arpa), arrays))
    if arpa:
        assert texts != list(map(ours(tokenizer, None), arrays))


@pytest.mark.parametrize(
    "wrong", [{"beam": 0}, {"beam_prune": 10}, {"token_prune": 5}, {"alpha": -1}]
)
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(UserError):
        BeamSearch(LETTERS, **wrong)


@pytest.mark.parametrize("log_probs", [np.zeros((2, 5)), np.zeros(4), np.full((2, 4), np.nan)])
def test_scores_of_the_wrong_shape_or_not_finite_are_refused(log_probs):
    with pytest.raises(UserError):
        BeamSearch(LETTERS).search(log_probs)
