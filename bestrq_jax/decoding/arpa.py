"""Opening an n-gram model with KenLM, whichever tool wrote it."""

import gzip
import mmap
import re
import tempfile
import unicodedata
import zlib
from pathlib import Path
from typing import Any, TextIO

from bestrq_jax.errors import UserError

_BINARY_MAGIC = b"mmap lm "
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_PREAMBLE_LINES = 1000
_BLOCK_CHARACTERS = 1 << 20
_SPECIAL = {"<s>", "</s>", "<unk>", "<UNK>"}
_COUNT = re.compile(r"ngram\s+\d+\s*=\s*(\d+)")
# Only these separate the fields: a no-break space may be part of a word.
_FIELD = re.compile(r"[^ \t\n]+")


def open_model(path: Path) -> tuple[Any, list[str]]:
    """Gives the `kenlm.Model` and its words, from ARPA text, gzipped or not, or KenLM's binary."""
    try:
        import kenlm
    except ImportError:
        raise UserError(
            'An n-gram model needs KenLM. Install it with `pip install "bestrq_jax[ngram]"`.'
        ) from None
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of an ARPA n-gram model.")
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    try:
        with path.open("rb") as file:
            magic = file.read(len(_BINARY_MAGIC))
        if magic == _BINARY_MAGIC:
            model, words = kenlm.Model(bytes(path), config), _binary_words(path)
        else:
            opener: Any = gzip.open if magic.startswith(_GZIP_MAGIC) else open
            with (
                opener(path, "rt", encoding="utf-8-sig") as source,
                tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as strict,
            ):
                words = _copy_strictly(source, strict)
                strict.flush()
                model = kenlm.Model(strict.name, config)
    except (OSError, ValueError, EOFError, MemoryError, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read as an n-gram model: {_reason(error)}.\n"
            "Give a complete ARPA file in UTF-8, of order 6 at most."
        ) from None
    return model, [word for word in words if word not in _SPECIAL]


def _reason(error: BaseException) -> str:
    """Keeps the cause from KenLM's message, without its C++ source lines and byte offsets."""
    message = str(error.__cause__ or error) or type(error).__name__
    message = re.sub(r"(?s)^.* threw \w+( because `.*?')?\.\n", "", message)
    return " ".join(re.sub(r"( at byte|Byte:) \d+", "", message).split())[:200].rstrip(".")


def _binary_words(path: Path) -> list[str]:
    # KenLM's Python module cannot list the words, but they end the file, "<unk>" first.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (start := content.rfind(b"<unk>\0")) < 0:
            raise ValueError("it was built without its words")
        return content[start:].decode().split("\0")[:-1]


def _copy_strictly(source: TextIO, strict: Any) -> list[str]:
    """Writes the model in the one layout that KenLM takes without a word, and gives its words.

    That has no preamble, tabs between the fields, an "<unk>" and at least two orders.
    """
    preamble = (source.readline(_BLOCK_CHARACTERS) for _ in range(_MOST_PREAMBLE_LINES))
    if not any(line.strip() == "\\data\\" for line in preamble):
        raise ValueError("it has no \\data\\ line")
    header, _ = _section(source)
    counts = [int(count) for count in _COUNT.findall("".join(header))]
    unigrams, heading = _section(source)
    if not counts or counts[0] != len(unigrams):
        raise ValueError(f"it holds {len(unigrams)} unigrams, which is not what its header says")
    tabbed = not any(" " in line for line in unigrams)
    unigrams = [_entry(_FIELD.findall(line), 1) for line in unigrams]
    words = [line.rstrip("\n").split("\t")[1] for line in unigrams]
    if {"<unk>", "<UNK>"}.isdisjoint(words):
        unigrams.append("-100\t<unk>\n")
    if len(counts) == 1:
        counts, heading = [*counts, 0], f"\\2-grams:\n\n{heading}"
    strict.write("\\data\\\n")
    for order, count in enumerate([len(unigrams), *counts[1:]], 1):
        strict.write(f"ngram {order}={count}\n")
    strict.writelines(["\n\\1-grams:\n", *unigrams, f"\n{heading}\n"])
    order = 2
    while lines := source.readlines(_BLOCK_CHARACTERS):
        # Line by line is several times slower, and the large models all have tabs.
        for index, line in enumerate(() if tabbed else lines):
            fields = _FIELD.findall(line)
            lines[index] = _entry(fields, order) if len(fields) > 1 else f"{line.strip()}\n"
            order += line.startswith("\\")
        strict.write(unicodedata.normalize("NFC", "".join(lines)))
    return words


def _section(source: TextIO) -> tuple[list[str], str]:
    """Gives the lines that are not blank up to the next heading, and that heading."""
    lines: list[str] = []
    for line in source:
        if line.startswith("\\"):
            return lines, line.strip()
        if line.strip():
            lines.append(unicodedata.normalize("NFC", line))
    raise ValueError("it ends too early")


def _entry(fields: list[str], order: int) -> str:
    if not order < len(fields) <= order + 2:
        raise ValueError(f'"{" ".join(fields)}" is not a {order}-gram')
    return "\t".join([fields[0], " ".join(fields[1 : order + 1]), *fields[order + 1 :]]) + "\n"
