"""Makes the config reference from the configs' values and the comments beside them.

python scripts/config_reference.py > docs/config.md
"""

import importlib
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from bestrq_jax import augment_defaults, defaults
from bestrq_jax.training.config import flatten

CONFIGS = ("bestrq", "ctc", "speaker_id", "enhancement", "tokenizer", "lm", "asr")

_COMMENTED = re.compile(r"^ +(?:config\.)?([\w.]+) = [^#\n]*# (.+)$", re.MULTILINE)
_INTRODUCTION = """\
# Config reference

`python scripts/config_reference.py` makes this page from the configs. Set a key with
`--config.KEY=VALUE`, and a tuple with commas. An empty cell under a preset means the default, and
`None` that the key is unset. The pages on [training](training.md) and on each task say more.
"""


def comments(*functions: Callable) -> dict[str, str]:
    found = (_COMMENTED.findall(inspect.getsource(function)) for function in functions)
    return {key: comment for pairs in found for key, comment in pairs}


def table(values: dict[str, Any], keys: Iterable[str], notes: dict, presets: dict) -> list[str]:
    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |".replace("|  |", "| |").replace("|  |", "| |")

    def shown(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

    lines = [line("Key", "Default", *(f"`{name}`" for name in presets), "Meaning")]
    lines.append("|---" * (3 + len(presets)) + "|")
    for key in sorted(keys, key=lambda key: ("." in key, key)):
        changed = (shown(each[key]) if key in each else "" for each in presets.values())
        lines.append(line(f"`{key}`", shown(values[key]), *changed, notes.get(key, "")))
    return lines


def reference() -> str:
    base = flatten(defaults.base_config())
    notes = comments(defaults.base_config, augment_defaults.augment_config)
    lines = [_INTRODUCTION, "## Every config\n", *table(base, base, notes, {})]
    with_conformer = defaults.base_config()
    defaults.add_conformer(with_conformer.model)
    conformer = {key: value for key, value in flatten(with_conformer).items() if key not in base}
    lines += ["\n## The Conformer\n", "`bestrq`, `ctc`, `speaker_id` and `asr` have these too.\n"]
    lines += table(conformer, conformer, comments(defaults.add_conformer), {})
    shared = base | conformer
    for name in CONFIGS:
        module = importlib.import_module(f"bestrq_jax.configs.{name}")
        values, presets = flatten(module.get_config()), module.PRESETS
        keys = {key for key in values if key not in shared or values[key] != shared[key]}
        keys = keys.union(*presets.values()) - {"task"}
        notes = comments(defaults.add_chunks, module.get_config)
        lines += [f"\n## `configs/{name}.py`\n", *table(values, keys, notes, presets)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
