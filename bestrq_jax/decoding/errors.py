"""Word and character error rates, and a picture of one utterance's errors."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

import jiwer
from rich.cells import cell_len

from bestrq_jax.data.tokenizer import normalise

_MARKS = {"equal": "", "substitute": "S", "delete": "D", "insert": "I"}
_WIDTH = 100


def error_rates(references: Iterable[str], hypotheses: Iterable[str]) -> dict[str, float]:
    """Gives a corpus's errors over its words and over its characters, spaces included.

    Where the references hold no word at all, the divisor is one.
    """
    counts = dict.fromkeys(("words", "substitutions", "deletions", "insertions"), 0)
    characters = character_errors = 0
    for pair in zip(references, hypotheses, strict=True):
        reference, hypothesis = map(normalise, pair)
        words = jiwer.process_words(reference, hypothesis)
        counts["words"] += len(reference.split())
        counts["substitutions"] += words.substitutions
        counts["deletions"] += words.deletions
        counts["insertions"] += words.insertions
        characters += len(reference)
        character_errors += _errors(jiwer.process_characters(reference, hypothesis))
    word_errors = counts["substitutions"] + counts["deletions"] + counts["insertions"]
    return {
        "wer": word_errors / max(counts["words"], 1),
        "cer": character_errors / max(characters, 1),
        **counts,
    }


def aligned(id: str, reference: str, hypothesis: str) -> str:
    """Gives a heading, then the two texts word under word, with S, D or I under each error."""
    output = jiwer.process_words(normalise(reference), normalise(hypothesis))
    heading = f"{normalise(id)}: {_errors(output)} wrong of {len(output.references[0])}"
    margin = ["ref:", "hyp:", "    "]
    blocks = [margin]
    for column in _columns(output):
        width = max(map(cell_len, column))
        if blocks[-1] is not margin and len(blocks[-1][2]) + 1 + width > _WIDTH:
            blocks.append(margin)
        blocks[-1] = [
            f"{line} {cell}{' ' * (width - cell_len(cell))}"
            for line, cell in zip(blocks[-1], column, strict=True)
        ]
    lines = (line.rstrip() for block in blocks for line in block)
    return "\n".join([heading, *filter(None, lines)])


def word_columns(reference: str, hypothesis: str) -> list[tuple[str, str, str]]:
    """Each word beside its counterpart or `*`, and S, D or I if that is an error."""
    return list(_columns(jiwer.process_words(normalise(reference), normalise(hypothesis))))


def _errors(output: jiwer.WordOutput | jiwer.CharacterOutput) -> int:
    return output.substitutions + output.deletions + output.insertions


def _columns(output: jiwer.WordOutput) -> Iterator[tuple[str, str, str]]:
    for chunk in output.alignments[0]:
        said = output.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        heard = output.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        for pair in zip_longest(said, heard, fillvalue="*"):
            yield *pair, _MARKS[chunk.type]
