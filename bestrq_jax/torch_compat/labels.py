"""Labels and tokenizers, in the files that SpeechBrain keeps them in."""

import ast
from collections.abc import Sequence
from pathlib import Path

from bestrq_jax.data.tokenizer import BLANK, Characters, SentencePiece, Tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat.source import Source

TOKENIZER_FILE = "tokenizer.ckpt"

_ARROW, _RULE = " => ", "=" * 16
_ENCODER = "speechbrain.dataio.encoder.CTCTextEncoder"


def encode_labels(labels: Sequence[str], **extras: str) -> bytes:
    """A label encoder's file. Escaped to ASCII, it reads the same in any locale."""
    lines = [f"{label!a}{_ARROW}{index}" for index, label in enumerate(labels)]
    more = [f"{key!a}{_ARROW}{value!a}" for key, value in {"starting_index": 0, **extras}.items()]
    return "\n".join([*lines, _RULE, *more, ""]).encode()


def read_labels(path: Path) -> tuple[list[str], dict[str, object]]:
    """The labels in the order of their indices, and the entries below the rule."""
    sections: list[list[tuple]] = [[]]
    try:
        for line in filter(None, map(str.strip, path.read_text("utf-8-sig").split("\n"))):
            if line == _RULE:
                sections.append([])
            else:
                label, _, value = line.rpartition(_ARROW)
                sections[-1].append((ast.literal_eval(label), ast.literal_eval(value)))
        by_index = {index: str(label) for label, index in sections[0]}
        labels = [by_index[index] for index in range(len(sections[0]))]
        return labels, dict(pair for section in sections[1:] for pair in section)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError):
        raise UserError(
            f"{path} is not a label encoder's file, whose lines are `'label' => index` with the"
            " indices 0, 1, 2 and so on."
        ) from None


def tokenizer_export(tokenizer: Tokenizer) -> tuple[str, dict[str, bytes]]:
    """The YAML that builds `tokenizer`, and its file."""
    if isinstance(tokenizer, SentencePiece):
        kind, content = "sentencepiece.SentencePieceProcessor", tokenizer.content
    else:
        kind, content = _ENCODER, encode_labels(tokenizer.pieces, blank_label=BLANK)
    return f"\ntokenizer: !new:{kind}\n", {TOKENIZER_FILE: content}


def read_tokenizer(origin: Source) -> Tokenizer:
    path = origin.beside(TOKENIZER_FILE, "label_encoder.txt", "*.model")
    content = path.read_bytes()
    if _RULE.encode() not in content.split():
        try:
            return SentencePiece(content)
        except UserError as error:
            raise UserError(f"{path} cannot serve as a tokenizer. {error}") from None
    labels, extras = read_labels(path)
    if labels[:1] != [extras.get("blank_label")]:
        raise UserError(f"{path} does not give the blank the index 0, as this model needs.")
    return Characters(labels)
