"""Text to token ids and back, by characters or by SentencePiece.

Id 0 is never a real token, so it is free to be CTC's blank and a decoder's start and end.
"""

import json
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from bestrq_jax.data.files import atomic
from bestrq_jax.data.subwords import WORD_START, Kind, train_model
from bestrq_jax.errors import UserError

BLANK = "<blank>"


def normalise(text: str) -> str:
    """Gives NFC with single spaces. Letter case is kept."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def spelled(spelling: str) -> str:
    """Gives the text of some tokens' `spellings`, joined."""
    return normalise(spelling.encode(errors="surrogateescape").decode(errors="replace"))


class Tokenizer(ABC):
    """A vocabulary. Two are equal if they would save the same file."""

    file_name: str
    content: bytes
    pieces: list[str]
    spellings: list[str]
    """What each token adds to a text: nothing for id 0, and a raw byte as a lone surrogate."""

    @property
    def size(self) -> int:
        return len(self.pieces)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Gives the ids of the normalised text, less whatever the vocabulary lacks."""

    @abstractmethod
    def covers(self, text: str) -> bool:
        """Says whether `encode` drops nothing."""

    def decode(self, ids: Iterable[int]) -> str:
        return spelled("".join(self.spellings[token] for token in ids))

    def words(self, ids: Iterable[int]) -> list[tuple[str, int, int]]:
        """Gives each word with the places in `ids` of its first and last token."""
        spans: list[list[tuple[str, int]]] = [[]]
        for place, token in enumerate(ids):
            for character in self.spellings[token]:
                if character.isspace():
                    spans.append([])
                else:
                    spans[-1].append((character, place))
        return [
            (word, span[0][1], span[-1][1])
            for span in spans
            for word in spelled("".join(character for character, _ in span)).split()
        ]

    def save(self, folder: Path) -> None:
        with atomic(Path(folder) / self.file_name) as partial:
            partial.write_bytes(self.content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)


class Characters(Tokenizer):
    """One token a character. The first piece is the blank, whatever its name."""

    file_name = "tokens.json"

    def __init__(self, pieces: Sequence[str]) -> None:
        self.pieces = [BLANK, *pieces[1:]]
        if not all(isinstance(piece, str) and piece for piece in pieces):
            raise UserError("A token is empty or is not text.")
        if self.size < 2 or len(set(self.pieces)) < self.size:
            raise UserError("The tokens must be the blank and at least one other, each once.")
        self.spellings = ["", *self.pieces[1:]]
        self.content = json.dumps(self.pieces, ensure_ascii=False).encode() + b"\n"
        self._ids = {piece: token for token, piece in enumerate(self.pieces)}

    def encode(self, text: str) -> list[int]:
        known = "".join(character for character in normalise(text) if character in self._ids)
        # A word that is dropped whole must not leave two spaces behind.
        return [self._ids[character] for character in " ".join(known.split())]

    def covers(self, text: str) -> bool:
        return self._ids.keys() >= set(normalise(text))


class SentencePiece(Tokenizer):
    """The pieces of a serialised SentencePiece model."""

    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor()
        try:
            model.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise UserError("It is not a SentencePiece model, or it is damaged.") from None
        self.pieces = model.id_to_piece(list(range(model.get_piece_size())))
        self.spellings = [self._spelling(token) for token in range(self.size)]
        if self.spellings[0]:
            raise UserError(
                f'Its id 0 is the piece "{self.pieces[0]}", but id 0 must be free for the blank. '
                "Train it with --unk_id=0."
            )

    def _spelling(self, token: int) -> str:
        if self._model.is_unknown(token) or self._model.is_control(token):
            return ""
        if self._model.is_byte(token):
            return bytes([int(self.pieces[token][1:-1], 16)]).decode(errors="surrogateescape")
        return self.pieces[token].replace(WORD_START, " ")

    def encode(self, text: str) -> list[int]:
        return [token for token in self._model.encode(normalise(text)) if self.spellings[token]]

    def covers(self, text: str) -> bool:
        ids = self._model.encode(normalise(text))
        return WORD_START not in text and self._model.unk_id() not in ids


def characters(texts: Iterable[str]) -> Characters:
    """Gives the blank, then the space and the texts' other characters in sorted order."""
    found: set[str] = set()
    for text in texts:
        found.update(normalise(text))
    if not found:
        raise UserError("Every transcript is empty, so there are no characters to learn.")
    return Characters([BLANK, *sorted(found | {" "})])


def train_sentencepiece(
    texts: Iterable[str],
    *,
    size: int,
    kind: Kind,
    coverage: float = 1.0,
    max_piece_length: int = 10,
    at_most: bool = False,
) -> SentencePiece:
    """Learns `size` pieces, id 0 included. For "char", `size` is only an upper bound.

    With `at_most`, it learns as many as the text has room for, and at least its characters.
    """
    texts = map(normalise, texts)
    return SentencePiece(train_model(texts, size, kind, coverage, max_piece_length, at_most))


def load_tokenizer(path: str | os.PathLike[str]) -> Tokenizer:
    """Reads a tokenizer's file, or finds it in a folder or in a run's assets."""
    path = Path(path)
    names = (Characters.file_name, SentencePiece.file_name)
    places = [path, *(folder / name for folder in (path, path / "assets") for name in names)]
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        problem = f"holds no {' or '.join(names)}" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Give a run that has a tokenizer, or a .model file.")
    try:
        if file.suffix.lower() != ".json":
            return SentencePiece(file.read_bytes())
        if not isinstance(pieces := json.loads(file.read_bytes()), list):
            raise UserError("It is not a list of tokens.")
        return Characters(pieces)
    except (UserError, ValueError, OSError) as error:
        raise UserError(f"{file} cannot serve as a tokenizer. {error}") from None
