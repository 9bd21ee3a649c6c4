"""Reading a `hyperparams.yaml`.

SpeechBrain's loader runs such a file. Here it is only parsed into nodes, and nothing is built.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.errors import UserError

Supported = Mapping[str, Mapping[str, tuple[Any, tuple[Any, ...]]]]
"""For each class and argument: SpeechBrain's default, and the values that our model reproduces."""


def top_level(path: Path) -> dict[str, yaml.Node]:
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return children(root)


def children(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


class Document:
    def __init__(self, path: Path) -> None:
        self._path, self._top = path, top_level(path)
        self._objects = {
            node.tag.rpartition(".")[2]: children(node)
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

    def require(self, supported: Supported) -> None:
        for kind in filter(self.builds, supported):
            for name, (default, values) in supported[kind].items():
                if (value := self.get(kind, name, default)) not in values:
                    raise self.unsupported(kind, name, value, values[-1])

    def framing(self, kind: str) -> dict[str, Any]:
        """The config's window and hop, from an `Fbank` or an `STFT` if there is one."""
        if not self.builds(kind):
            return {}
        window_ms = self.number(kind, "win_length", 25)
        window = round(window_ms * SAMPLE_RATE / 1000)
        if (n_fft := self.get(kind, "n_fft", 400)) != window:
            raise self.unsupported(kind, "n_fft", n_fft, f"the window's {window}")
        return {"model.window_ms": window_ms, "model.hop_ms": self.number(kind, "hop_length", 10)}

    def unsupported(self, kind: str, name: str, value: Any, wanted: Any) -> UserError:
        return UserError(
            f"{self._path} builds {kind} with {name} {value}, but this model needs {wanted}, so"
            " the weights would give other results here."
        )
