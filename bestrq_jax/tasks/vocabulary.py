"""Learning a tokenizer: as a run of its own, or for a model that was given none."""

from collections.abc import Iterable
from pathlib import Path

from ml_collections import ConfigDict

from bestrq_jax.console import warn
from bestrq_jax.data.subwords import Kind
from bestrq_jax.data.text import read_sentences
from bestrq_jax.data.tokenizer import Tokenizer, normalise, train_sentencepiece
from bestrq_jax.tasks import checks
from bestrq_jax.tasks.protocol import Preparation
from bestrq_jax.tasks.recognition import case_of

_KINDS: dict[str, Kind] = {"unigram": "unigram", "bpe": "bpe", "characters": "char"}
_NAMED_CHARACTERS = 12


class Vocabulary(Preparation):
    use = "Give it to configs/lm.py or configs/asr.py as --config.tokenizer"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        check(config)

    def write(self, assets: Path) -> list[str]:
        data, options = self.config.data, self.config.model
        tokenizer = train_sentencepiece(
            read_sentences(data.train, data.splits),
            size=options.vocabulary,
            kind=_KINDS[options.tokens],
            coverage=options.coverage,
            max_piece_length=options.max_piece_length,
        )
        lines = [f"tokens:   {tokenizer.size:,}, {options.tokens}"]
        for split in ("train", "valid", "test"):
            if data[split]:
                texts = read_sentences(data[split], data.splits if split == "train" else None)
                lines.append(f"{split + ':':10}{_describe(tokenizer, texts, f'data.{split}')}")
        tokenizer.save(assets)
        return lines


def check(config: ConfigDict) -> None:
    checks.require(config, checks.one_of(*_KINDS), "model", "tokens")
    checks.require(config, checks.POSITIVE, "model", "vocabulary")


def learn(config: ConfigDict, texts: Iterable[str]) -> Tokenizer:
    """As many pieces as the text has room for, up to `model.vocabulary`."""
    kind, size = _KINDS[config.model.tokens], config.model.vocabulary
    return train_sentencepiece(texts, size=size, kind=kind, at_most=True)


def warn_of_unknown(tokenizer: Tokenizer, characters: Iterable[str], where: str) -> None:
    """`characters` are those of normalised texts."""
    in_case = case_of(tokenizer)
    if unknown := sorted(each for each in characters if not tokenizer.covers(in_case(each))):
        more = len(unknown) - _NAMED_CHARACTERS
        warn(
            f"the tokenizer cannot spell {' '.join(map(repr, unknown[:_NAMED_CHARACTERS]))}"
            f"{f' and {more:,} more' * (more > 0)} in {where}, so they are dropped from the text."
        )


def _describe(tokenizer: Tokenizer, texts: Iterable[str], where: str) -> str:
    in_case, characters = case_of(tokenizer), set[str]()
    sentences = words = tokens = 0
    for text in map(normalise, texts):
        characters.update(text)
        sentences += 1
        words += text.count(" ") + 1
        tokens += len(tokenizer.encode(in_case(text)))
    warn_of_unknown(tokenizer, characters, where)
    return f"{sentences:,} sentences, {tokens:,} tokens, {tokens / words:.2f} a word"
