"""The most tokens that audio of each length has in a run's data.

The decoder takes a step for every slot of a batch, and there are many more frames than tokens.
"""

import json
from pathlib import Path

import numpy as np
from jaxtyping import Int

_FILE = "lengths.json"


def write(
    assets: Path,
    samples: Int[np.ndarray, " rows"],
    tokens: Int[np.ndarray, " rows"],
    longest_trained: int,
) -> None:
    order = np.argsort(samples, kind="stable")
    most, first = np.unique(np.maximum.accumulate(tokens[order]), return_index=True)
    steps = np.stack([samples[order][first], most], axis=1).tolist()
    (assets / _FILE).write_text(json.dumps({"steps": steps, "longest": int(longest_trained)}))


def read(assets: Path) -> list[tuple[int, int]]:
    """Rising pairs: from so many samples on, up to so many tokens."""
    return json.loads((assets / _FILE).read_text())["steps"]


def longest_trained(assets: Path) -> int | None:
    """In samples. An imported model does not say."""
    file = assets / _FILE
    return json.loads(file.read_text())["longest"] if file.exists() else None
