"""The language model that a recogniser decodes with: borrowed from its run, checked and kept."""

from pathlib import Path
from typing import NamedTuple

from bestrq_jax.data.files import atomic
from bestrq_jax.data.tokenizer import Tokenizer, load_tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.protocol import OtherRun
from bestrq_jax.torch_compat import files
from bestrq_jax.torch_compat.lm import STORED, stored_weights

_TASK = "bestrq_jax.tasks.lm:LanguageModelling"


class Borrowed(NamedTuple):
    path: Path
    tokenizer: Tokenizer
    weights: Weights

    @classmethod
    def of(cls, run: OtherRun) -> "Borrowed":
        """From a language model's run, or from a recogniser's that holds one."""
        weights = run.weights() if run.config.task == _TASK else stored_weights(run.assets)
        if not weights:
            raise UserError(f"{run.path} holds no language model. Give a run of configs/lm.py.")
        return cls(run.path, load_tokenizer(run.assets), weights)

    def require(self, tokenizer: Tokenizer, source: object) -> None:
        if tokenizer != self.tokenizer:
            raise UserError(
                f"the language model {self.path} has another tokenizer ({self.tokenizer.size:,}"
                f" tokens) than {source} ({tokenizer.size:,}), so its scores would mean nothing."
                f"\nTrain one with --config.tokenizer={source}."
            )

    def store(self, assets: Path) -> None:
        with atomic(assets / STORED) as partial:
            partial.write_bytes(files.encode(self.weights, files.SAFETENSORS))
