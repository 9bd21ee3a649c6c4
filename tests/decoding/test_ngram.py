import gzip
import math
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from bestrq_jax.data.tokenizer import characters
from bestrq_jax.decoding.ctc_beam import BeamSearch
from bestrq_jax.decoding.ngram import NGram
from bestrq_jax.errors import UserError

pytest.importorskip("kenlm")

LETTERS = characters(["cat cot café"])
ARPA = """\
\\data\\
ngram 1=6
ngram 2=3
ngram 3=1

\\1-grams:
-3\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.5\tcat\t-0.25
-2\tcot
-1.5\tcafé\t-0.125

\\2-grams:
-0.75\t<s> café\t-0.5
-0.25\tcafé cot\t-1
-1\tcat cat

\\3-grams:
-0.125\t<s> café cot

\\end\\
"""
WORDS = ["café", "cot", "cat", "cat", "cot", "tot"]
# A bigram, a trigram, a unigram, a bigram, a back-off, and an unknown word with its penalty.
LOG10 = [-0.75, -0.125, -1 - 0.5, -1, -0.25 - 2, -3 - 10]


def load(tmp_path, content, tokenizer=LETTERS):
    path = tmp_path / "mödel.lm"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return NGram(path, tokenizer, alpha=1 / math.log(10), beta=0)


def scores(ngram):
    state, found = ngram.start, []
    for word in WORDS:
        score, state = ngram.score(state, word)
        found.append(score)
    return found


FORMS = {
    "plain": ARPA,
    "crlf": ARPA.replace("\n", "\r\n"),
    "bom": "\ufeff" + ARPA,
    "gzip": gzip.compress(ARPA.encode()),
    "preamble": "Made by a toolkit\n\n" + ARPA,
    "spaces": ARPA.replace("\t", "  "),
    "trailing spaces": ARPA.replace("\n", " \n"),
    "padded counts": ARPA.replace("=", "=   "),
    "no blank lines": ARPA.replace("\n\n", "\n"),
    "no last newline": ARPA.rstrip(),
    "decomposed": unicodedata.normalize("NFD", ARPA),
    "upper-case unk": ARPA.replace("<unk>", "<UNK>"),
    # ARPA, through KenLM's `build_binary trie`.
    "binary": Path(__file__).with_name("trigram.binary").read_bytes(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_gives_the_models_scores_in_silence(form, tmp_path, capfd):
    ngram = load(tmp_path, FORMS[form])
    assert scores(ngram) == pytest.approx(LOG10)
    assert [ngram.unfinished(start) for start in ("", "co", "café", "ct", "o" * 12)] == [
        0, 0, 0, -10, -20
    ]  # fmt: skip
    assert capfd.readouterr() == ("", "")


def test_a_model_of_unigrams_without_unk_works(tmp_path, capfd):
    text = "\\data\\\nngram 1=4\n\n\\1-grams:\n-9 <s>\n-1 </s>\n-2 cat\n-inf cot\n\n\\end\\\n"
    assert scores(load(tmp_path, text)) == pytest.approx([-110, -100, -2, -2, -100, -110])
    assert capfd.readouterr() == ("", "")


DAMAGED = {
    "empty": "",
    "prose": "the cat sat\n",
    "cut in the unigrams": ARPA[:70],
    "cut later": ARPA[:-30],
    "cut gzip": FORMS["gzip"][:-20],
    "cut binary": FORMS["binary"][:150],
    "too few unigrams": ARPA.replace("1=6", "1=7"),
    "too few bigrams": ARPA.replace("2=3", "2=4"),
    "too many bigrams": ARPA.replace("2=3", "2=2"),
    "absurd count": ARPA.replace("2=3", "2=3000000000000000"),
    "not a number": ARPA.replace("-0.25", "x"),
    "no start": ARPA.replace("<s>", "<b>"),
    "latin-1": ARPA.encode("latin-1"),
    "noise": np.random.default_rng(0).bytes(999),
}


@pytest.mark.parametrize("form", DAMAGED)
def test_a_damaged_model_is_refused_by_name_in_two_lines(form, tmp_path, capfd):
    with pytest.raises(UserError, match=r"mödel\.lm cannot be read") as refusal:
        load(tmp_path, DAMAGED[form])
    assert re.fullmatch(r".*\n.*", str(refusal.value)) and ".cc:" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_a_missing_file_or_library_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"absent\.arpa is not a file"):
        BeamSearch(LETTERS, ngram=tmp_path / "absent.arpa")
    monkeypatch.setitem(sys.modules, "kenlm", None)
    with pytest.raises(UserError, match="pip install"):
        load(tmp_path, ARPA)


@pytest.mark.parametrize(
    ("text", "message"), [("CAT COT CAFÉ", "in upper case"), ("кот", "almost none")]
)
def test_a_model_whose_words_cannot_be_spelled_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path, ARPA, characters([text]))


def test_the_model_decides_between_words_that_sound_alike(tmp_path):
    (tmp_path / "model.arpa").write_text(ARPA, encoding="utf-8")
    probs = np.eye(LETTERS.size)[LETTERS.encode("cat café cat")] + 1e-9
    probs[1, LETTERS.encode("ao")] = 0.4, 0.6
    probs[-2, LETTERS.encode("ao")] = 0.6, 0.4

    def best(**settings):
        return LETTERS.decode(BeamSearch(LETTERS, **settings).search(np.log(probs))[0].tokens)

    assert best() == "cot café cat"
    assert best(ngram=tmp_path / "model.arpa") == "cat café cot"
