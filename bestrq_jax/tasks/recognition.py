"""What every task that learns from transcripts shares: its tokens, and its error rates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.labels import TRANSCRIPT, labelled
from bestrq_jax.data.tokenizer import Tokenizer, load_tokenizer, normalise
from bestrq_jax.tasks.protocol import Metric, Record, Task


def case_of(tokenizer: Tokenizer) -> Callable[[str], str]:
    """A vocabulary of one letter case cannot spell the other, so texts are given its own."""
    letters = "".join(tokenizer.spellings)
    return str.upper if letters.isupper() else str.lower if letters.islower() else str


class Recognition(Task):
    best_by = "wer"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.assets)

    @cached_property
    def _in_case(self) -> Callable[[str], str]:
        return case_of(self.tokenizer)

    def admit(self, corpus: Corpus) -> Corpus:
        return labelled(corpus, TRANSCRIPT)

    def store_tokenizer(self, tokenizer: Tokenizer) -> None:
        # An earlier start that saved no checkpoint may have left one of the other kind.
        for kind in Tokenizer.__subclasses__():
            (self.assets / kind.file_name).unlink(missing_ok=True)
        tokenizer.save(self.assets)

    def same_tokens(self, other: Path) -> bool:
        return load_tokenizer(other) == self.tokenizer

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(self._in_case(text))

    def record(self, utterance: Utterance, tokens: Sequence[int]) -> Record:
        reference = normalise(self._in_case(utterance.labels[TRANSCRIPT]))
        return {"reference": reference, "hypothesis": self.tokenizer.decode(tokens)}

    def score(self, metrics: Mapping[str, Metric], records: Sequence[Record]) -> dict[str, float]:
        scores = super().score(metrics, records)
        if records:
            from bestrq_jax.decoding.errors import error_rates

            texts = ([record[side] for record in records] for side in ("reference", "hypothesis"))
            scores |= error_rates(*texts)
        return scores

    def explain(self, record: Record) -> str:
        from bestrq_jax.decoding.errors import aligned

        return aligned(record["id"], record["reference"], record["hypothesis"]) + "\n"
