"""What the `hyperparams.yaml` of a recogniser or a language model says that tensors cannot."""

from pathlib import Path
from typing import Any

from bestrq_jax.torch_compat.document import Document, Supported, children
from bestrq_jax.torch_compat.settings import read_settings

_FILE, _SEARCHER, _WEIGHTS = "its model", "S2SRNNBeamSearcher", "its scorers"
_LEAKY = {"activation": ("LeakyReLU", ("LeakyReLU",))}
_TOKENS = {f"{name}_index": (0, (0,)) for name in ("bos", "eos", "blank")}
_LANGUAGE_MODEL: Supported = {_FILE: _TOKENS, "RNNLM": _LEAKY}
_RECOGNISER: Supported = {
    **_LANGUAGE_MODEL,
    _SEARCHER: _TOKENS,
    "CRDNN": {
        **_LEAKY,
        "time_pooling": (False, (True,)),
        "time_pooling_size": (2, (4,)),
        "using_2d_pooling": (False, (False,)),
    },
    "AttentionalRNNDecoder": {"scaling": (1, (1,))},
}


class _Checked(Document):
    def __init__(self, path: Path, fixed: Supported) -> None:
        super().__init__(path)
        self._objects[_FILE] = self._top
        if self.builds("ScorerBuilder"):
            self._objects[_WEIGHTS] = children(self._objects["ScorerBuilder"].get("weights"))
        self.require(fixed)


def check_language_model(path: Path) -> None:
    _Checked(path, _LANGUAGE_MODEL)


def recogniser_settings(path: Path) -> dict[str, Any]:
    """The features and the search. Of a template's two searchers, the later is its test's."""
    document = _Checked(path, _RECOGNISER)
    number, decode = document.number, dict[str, Any]()
    if document.builds(_SEARCHER):
        ends = document.get(_SEARCHER, "using_eos_threshold", True)
        shifts = document.get(_SEARCHER, "using_max_attn_shift", False)
        decode |= {
            "beam": int(number(_SEARCHER, "beam_size", 1)),
            "temperature": number(_SEARCHER, "temperature", 1),
            "end_threshold": number(_SEARCHER, "eos_threshold", 1.5) if ends else 0.0,
            "max_shift": int(number(_SEARCHER, "max_attn_shift", 60)) if shifts else 0,
        }
    if document.builds(_WEIGHTS):
        decode |= {f"{name}_weight": number(_WEIGHTS, name, 0) for name in ("coverage", "ctc")}
    if document.builds(_WEIGHTS) and document.builds("RNNLMScorer"):
        decode["lm_weight"] = number(_WEIGHTS, "rnnlm", 0)
        decode["lm_temperature"] = number("RNNLMScorer", "temperature", 1)
    return read_settings(path) | {f"decode.{key}": value for key, value in decode.items()}
