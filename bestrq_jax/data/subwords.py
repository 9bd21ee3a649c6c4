"""Training a SentencePiece model in memory, on text of any size."""

import heapq
import io
import random
import re
from collections.abc import Iterable
from typing import Literal, get_args

from bestrq_jax.errors import UserError

Kind = Literal["unigram", "bpe", "char"]
WORD_START = "\u2581"

SAMPLE_CHARACTERS = 20_000_000
"""More text is sampled. From 2**25 on, the library's float32 coverage loses rare characters."""

# The library skips a line of over 4192 bytes, and one that holds its own marker U+2585.
_LINE = re.compile(r"\S.{0,999}(?= |$)|\S{1000}")
_RESERVED = re.compile(f"[\0\u2585{WORD_START}]")


def _sample(texts: Iterable[str]) -> tuple[list[str], set[str]]:
    """Gives a seeded sample of short lines that holds every character, and the characters."""
    draws, held = random.Random(0), 0
    heap: list[tuple[float, int, str]] = []
    alphabet: set[str] = set()
    # The library would pass over a literal "<unk>", and so might never learn its letters.
    safe = (_RESERVED.sub(" ", text).replace("<unk>", "<unk >") for text in texts)
    for place, line in enumerate(line for text in safe for line in _LINE.findall(text)):
        alphabet.update(line)
        heapq.heappush(heap, (draws.random(), place, line))
        held += len(line) + 1
        while held > SAMPLE_CHARACTERS:
            held -= len(heapq.heappop(heap)[2]) + 1
    lines = [line for _, _, line in sorted(heap, key=lambda entry: entry[1])]
    alphabet.discard(" ")
    return lines + sorted(alphabet.difference(*lines)), alphabet


def train_model(
    texts: Iterable[str],
    size: int,
    kind: Kind,
    coverage: float,
    max_piece_length: int,
    at_most: bool,
) -> bytes:
    """Gives the serialised model, for texts that are already normalised."""
    import sentencepiece

    if kind not in get_args(Kind):
        raise UserError(f'There is no tokenizer "{kind}". Use {", ".join(get_args(Kind))}.')
    if not 0.98 <= coverage <= 1:
        raise UserError(f"The tokenizer's coverage is {coverage}. Set it from 0.98 to 1.")
    if not 1 <= max_piece_length <= 512:
        raise UserError(f"The longest piece is {max_piece_length}. Set it from 1 to 512.")
    lines, alphabet = _sample(texts)
    if not lines:
        raise UserError("The text is empty, so there are no pieces to learn.")

    if at_most:
        size = max(size, len(alphabet) + 2)

    def refusal(bound: str, fitting: int | str) -> UserError:
        return UserError(
            f"A vocabulary of {size} does not fit this text. Set its size to {bound} {fitting}."
        )

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type=kind,
            # With too small a size, "char" would drop characters without a word.
            vocab_size=len(alphabet) + 2 if kind == "char" else min(max(size, 1), 2**30),
            hard_vocab_limit=not at_most,
            character_coverage=coverage,
            max_sentencepiece_length=max_piece_length,
            unk_id=0,
            bos_id=-1,
            eos_id=-1,
            pad_id=-1,
            # The default, NFKC, rewrites text: a model could never emit the reference's "½".
            normalization_rule_name="identity",
            minloglevel=2,
        )
    except RuntimeError as error:
        if most := re.search(r"set it to a value <= (\d+)", str(error)):
            raise refusal("at most", most[1]) from None
        if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise refusal("at least", least[1]) from None
        raise
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()
    if learned > size:
        raise refusal("at least", learned)
    return model.getvalue()
