import csv
import io
import pickle
import re

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.data import subwords
from bestrq_jax.data.tokenizer import (
    Characters,
    SentencePiece,
    characters,
    load_tokenizer,
    normalise,
    train_sentencepiece,
)
from bestrq_jax.errors import UserError
from tests.support import REPOSITORY

with (REPOSITORY / "bestrq_jax/data/sample/speech.csv").open() as file:
    TEXTS = [row["wrd"] for row in csv.DictReader(file)]
AWKWARD = ["\ufb01ne \u00bd \uff21", "cafe\u0301\u00a0 Noir\r\n", "日本語", "<unk> <s> \u2047", ""]
KINDS = ["unigram", "bpe", "char"]


def users_model(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, minloglevel=2, **settings
    )
    return model.getvalue()


@pytest.fixture(scope="module", params=["characters", *KINDS])
def tokenizer(request):
    if request.param == "characters":
        return characters(TEXTS + AWKWARD)
    return train_sentencepiece(TEXTS + AWKWARD, size=120, kind=request.param)


def test_characters_are_the_blank_then_sorted_with_the_space():
    assert characters(["ba", "e\u0301B"]).pieces == ["<blank>", " ", "B", "a", "b", "\u00e9"]


def test_text_comes_back_unchanged_but_for_spacing_and_unicode_form(tokenizer):
    assert normalise(AWKWARD[1]) == "caf\u00e9 Noir"
    for text in TEXTS + AWKWARD:
        ids = tokenizer.encode(text)
        assert tokenizer.covers(text) and 0 not in ids
        assert tokenizer.decode(ids) == normalise(text)


def test_what_the_vocabulary_lacks_is_dropped_and_reported(tokenizer):
    text = "No\u0416ir \u0416\u0416 Noir"
    assert not tokenizer.covers(text) and not tokenizer.covers("Noir\u2581Noir")
    assert 0 not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == "Noir Noir"


@settings(max_examples=40)
@given(st.data())
def test_words_are_the_decoded_text_and_their_tokens_spell_them(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, tokenizer.size - 1), max_size=12))
    words = tokenizer.words(ids)
    assert " ".join(word for word, _, _ in words) == tokenizer.decode(ids)
    for word, first, last in words:
        assert tokenizer.decode(ids[first : last + 1]) == word
        assert tokenizer.decode([ids[first]]) and tokenizer.decode([ids[last]])


def test_a_saved_tokenizer_is_found_by_folder_run_or_file(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "assets")
    [file] = (tmp_path / "assets").iterdir()
    for loaded in [*map(load_tokenizer, (tmp_path, file.parent, str(file)))]:
        assert loaded == tokenizer != characters(["other"])
        assert pickle.loads(pickle.dumps(loaded)).encode(TEXTS[0]) == tokenizer.encode(TEXTS[0])


def test_imported_characters_keep_their_order():
    assert Characters(["<blank>", "b", " ", "a"]).encode("a b") == [3, 2, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokens.json", b'["<blank>", "a", "a"]'),
        ("tokens.json", b'{"a": 1}'),
        ("tokens.json", b'["<blank>", 3]'),
        ("tokens.json", b'["<bl'),
        ("tokenizer.model", b""),
        ("tokenizer.model", b"<unk>\t0\n"),
        ("other.txt", b""),
    ],
)
def test_a_damaged_or_absent_tokenizer_is_named(tmp_path, capfd, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(str(tmp_path))):
        load_tokenizer(tmp_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": 100},
        {"vocab_size": 100, "pad_id": 0, "unk_id": 3},
        {"vocab_size": 200, "split_by_whitespace": False},
        {"vocab_size": 100, "treat_whitespace_as_suffix": True},
        {"vocab_size": 360, "byte_fallback": True},
    ],
)
def test_a_users_model_works_whatever_its_special_pieces(settings):
    tokenizer = SentencePiece(users_model(character_coverage=1.0, **settings))
    for text in TEXTS[:5]:
        ids = [1, *tokenizer.encode(f"{text} 日本"), 2]
        expected = f"{text} 日本" if "byte_fallback" in settings else text
        assert tokenizer.decode(ids) == expected
        assert [word for word, _, _ in tokenizer.words(ids)] == expected.split()


def test_a_model_whose_id_0_is_a_real_piece_is_refused(tmp_path):
    (tmp_path / "mine.model").write_bytes(users_model(vocab_size=100, unk_id=3))
    with pytest.raises(UserError, match=r"mine\.model.*--unk_id=0"):
        load_tokenizer(tmp_path / "mine.model")


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_repeatable_silent_and_leaves_no_files(kind, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    first, second = (train_sentencepiece(iter(TEXTS), size=100, kind=kind) for _ in range(2))
    assert first == second and (first.size == 100 or kind == "char")
    assert capfd.readouterr() == ("", "") and not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_pieces_equal_speechbrains(kind, tmp_path):
    peer = pytest.importorskip("speechbrain.tokenizers.SentencePiece")
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    theirs = peer.SentencePiece(
        str(tmp_path), 150, "text.csv", model_type=kind, text_file=str(tmp_path / "text.txt")
    ).sp
    ours = train_sentencepiece(TEXTS, size=150, kind=kind)
    assert ours.pieces == theirs.id_to_piece(list(range(150)))
    assert [ours.encode(text) for text in TEXTS] == theirs.encode(TEXTS)


@pytest.mark.parametrize("line", ["ab " * 9000 + "z", "ab" * 9000 + "z", "ab \u2585 z"], ids=len)
def test_no_line_is_skipped(line):
    assert train_sentencepiece(["a b", line], size=5, kind="bpe").covers("z")


def test_huge_text_is_sampled_throughout_and_keeps_its_rarest_characters(monkeypatch):
    monkeypatch.setattr(subwords, "SAMPLE_CHARACTERS", 500)
    texts = ["abab"] * 2000 + ["\u0416"] + ["cdcd"] * 2000
    assert sum(map(len, subwords._sample(texts)[0])) <= 500
    tokenizer = train_sentencepiece(texts, size=13, kind="bpe")
    assert tokenizer.covers("\u0416") and len(tokenizer.encode("abab cdcd")) == 2


@pytest.mark.parametrize(
    ("kind", "size", "step"),
    [("unigram", 5000, 1), ("bpe", 50000, 1), *((kind, 4, -1) for kind in KINDS)],
)
def test_a_size_that_does_not_fit_is_refused_with_one_that_does(kind, size, step):
    with pytest.raises(UserError, match="at most" if step > 0 else "at least") as refusal:
        train_sentencepiece(TEXTS, size=size, kind=kind)
    fitting = int(re.findall(r"\d+", str(refusal.value))[-1])
    assert train_sentencepiece(TEXTS, size=fitting, kind=kind).size == fitting
    with pytest.raises(UserError):
        train_sentencepiece(TEXTS, size=fitting + step, kind=kind)


@pytest.mark.parametrize("wrong", [{"kind": "word"}, {"coverage": 0.5}, {"max_piece_length": 0}])
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(UserError):
        train_sentencepiece(TEXTS, **{"size": 100, "kind": "bpe", **wrong})


def test_empty_text_is_refused():
    with pytest.raises(UserError, match="empty"):
        characters(["", " "])
    with pytest.raises(UserError, match="empty"):
        train_sentencepiece(["", " "], size=10, kind="unigram")
