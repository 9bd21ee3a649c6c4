"""What a `hyperparams.yaml` says that tensors cannot: the features, and the kind of Conformer.

SpeechBrain's loader runs such a file. Here it is only parsed into nodes, and nothing is built.
"""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat.hyperparams import FIXED_FLOOR_POWER

# For each class and argument: SpeechBrain's default, and the values that our model reproduces.
_SUPPORTED: dict[str, dict[str, tuple[Any, tuple[Any, ...]]]] = {
    "Fbank": {
        "sample_rate": (SAMPLE_RATE, (SAMPLE_RATE,)),
        "f_min": (0, (0,)),
        "f_max": (None, (None, SAMPLE_RATE / 2)),
        "filter_shape": ("triangular", ("triangular",)),
        "deltas": (False, (False,)),
        "context": (False, (False,)),
    },
    "Filterbank": {"amin": (1e-10, (FIXED_FLOOR_POWER,)), "top_db": (80, (math.inf,))},
    "InputNormalization": {
        "norm_type": ("global", ("sentence", "global")),
        "std_norm": (True, (True,)),
    },
    "ConvolutionFrontEnd": {"activation": ("LeakyReLU", ("LeakyReLU",))},
    "TransformerASR": {
        "conformer_activation": ("Swish", ("GELU",)),
        "causal": (True, (False,)),
    },
}


def read_settings(path: Path) -> dict[str, Any]:
    """Config values by key. Refuses a file that describes a model which ours would not equal."""
    document = _Document(path)
    for kind, arguments in _SUPPORTED.items():
        for name, (default, supported) in arguments.items():
            if (
                document.builds(kind)
                and (value := document.get(kind, name, default)) not in supported
            ):
                raise document.unsupported(kind, name, value, supported[-1])
    settings: dict[str, Any] = {}
    if document.builds("Fbank"):
        window_ms = document.number("Fbank", "win_length", 25)
        window = round(window_ms * SAMPLE_RATE / 1000)
        if (n_fft := document.get("Fbank", "n_fft", 400)) != window:
            raise document.unsupported("Fbank", "n_fft", n_fft, f"the window's {window}")
        settings["model.window_ms"] = window_ms
        settings["model.hop_ms"] = document.number("Fbank", "hop_length", 10)
        settings["model.floor"] = "fixed" if document.builds("Filterbank") else "peak"
    if document.builds("InputNormalization"):
        by_sentence = document.get("InputNormalization", "norm_type", "global") == "sentence"
        settings["model.normalisation"] = "utterance" if by_sentence else "fixed"
    if document.builds("TransformerASR"):
        # The tensors alone cannot show that the last layer is missing.
        settings["model.layers"] = int(document.number("TransformerASR", "num_encoder_layers", 6))
    return settings


def top_level(path: Path) -> dict[str, yaml.Node]:
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return _children(root)


def _children(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


class _Document:
    def __init__(self, path: Path) -> None:
        self._path, self._top = path, top_level(path)
        self._objects = {
            node.tag.rpartition(".")[2]: _children(node)
            for node in self._top.values()
            if node.tag.startswith("!new:")
        }

    def builds(self, kind: str) -> bool:
        return kind in self._objects

    def get(self, kind: str, name: str, default: Any) -> Any:
        """An argument's plain value; for a class, its name."""
        if (node := self._objects[kind].get(name)) is None:
            return default
        if node.tag == "!ref" and (target := re.fullmatch(r"<(\w+)>", str(node.value))):
            node = self._top.get(target[1], node)
        if node.tag.startswith("!name:"):
            return node.tag.rpartition(".")[2]
        try:
            return yaml.constructor.SafeConstructor().construct_object(node, deep=True)
        except yaml.YAMLError:
            raise UserError(f"{self._path}: write {kind}'s {name} as a plain value.") from None

    def number(self, kind: str, name: str, default: float) -> float:
        value = self.get(kind, name, default)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise self.unsupported(kind, name, value, "a number")
        return float(value)

    def unsupported(self, kind: str, name: str, value: Any, wanted: Any) -> UserError:
        return UserError(
            f"{self._path} builds {kind} with {name} {value}, but this model needs {wanted}, so"
            " the weights would give other results here."
        )
