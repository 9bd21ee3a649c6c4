"""Runs with first weights, and their exports, so that both sides time the same model.

Call these `apart`, as they import JAX.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

SPEAKERS = [f"speaker{index}" for index in range(4)]
LETTERS = [*ascii_uppercase, "'"]

_SEARCH = {
    "decode.temperature": 1.25,
    "decode.lm_temperature": 1.25,
    "decode.lm_weight": 0.5,
    "decode.ctc_weight": 0.0,
    "decode.coverage_weight": 1.5,
    "decode.end_threshold": 1.5,
}
# What makes a preset's work the peer's, by config.
_AS_THE_PEER = {
    "ctc": {"model.freeze": "nothing", "model.blank_share": 0.0, "decode.beam": 1},
    "speaker_id": {"data.crop_seconds": None},
    # An untrained mask would otherwise lie around 0, and leave little to compare.
    "enhancement": {"model.first_mask": 0.7, "model.loss": "features", "data.crop_seconds": None},
    "asr": _SEARCH | {"model.normalisation": "utterance", "model.freeze": "nothing"},
}


def settings(spec: str) -> dict[str, Any]:
    """Only the CTC recipe augments, as only there does the peer do the same."""
    from bestrq_jax.training.config import read_config

    values = {"train.precision": "fp32", **_AS_THE_PEER.get(spec.partition(":")[0], {})}
    if spec != "ctc":
        switches = read_config(spec).config.augment.items()
        values |= {f"augment.{key}": False for key, value in switches if value is True}
    return values | ({"augment.gain": "0,0"} if spec.startswith("enhancement") else {})


def symbols(spec: str) -> list[str]:
    """The template's 1000 pieces are as many characters here, so that text can be drawn."""
    wide = spec in ("lm", "lm:decoding", "asr")
    return [chr(0x4E00 + index) for index in range(998)] if wide else LETTERS


def untrained_run(
    path: Path,
    spec: str,
    overrides: Mapping[str, Any] | None = None,
    fill: Callable[[Path], None] | None = None,
) -> None:
    """`fill` writes the run's assets."""
    from bestrq_jax.training.checkpoints import Checkpoints, Progress
    from bestrq_jax.training.config import read_config
    from bestrq_jax.training.devices import Devices
    from bestrq_jax.training.run import Run
    from bestrq_jax.training.steps import Steps
    from bestrq_jax.training.task_code import task_class

    request, run = read_config(spec, overrides), Run(path)
    run.claim(config=request.name, presets=request.presets, command="")
    if fill:
        fill(run.assets)
    task = task_class(request.config.task, trust_code=True)(request.config, run.assets)
    run.write_config(request.config)
    checkpoints = Checkpoints(run.checkpoints)
    weights = Steps(task, request.config, Devices()).initial_weights(np.uint32(0))
    checkpoints.save(Progress(), model=weights)
    checkpoints.wait()


def make_run(folder: Path, spec: str) -> None:
    untrained_run(folder / "run", spec, settings(spec), partial(_fill, folder, spec))


def make(folder: Path, spec: str) -> None:
    from bestrq_jax.cli.runtime import prepare_process

    prepare_process()
    from bestrq_jax.training.exporting import export_run

    make_run(folder, spec)
    export_run(folder / "run", folder / "export", suffixes=[".ckpt"])


def write_labels(spec: str, assets: Path) -> None:
    """The tokens or the classes, where the task has them."""
    from bestrq_jax.data.classes import save_classes
    from bestrq_jax.data.tokenizer import characters

    if spec.startswith("speaker_id"):
        save_classes(assets, names=SPEAKERS)
    elif spec.startswith(("ctc", "lm", "asr")):
        characters([" ".join(symbols(spec))]).save(assets)


def _fill(folder: Path, spec: str, assets: Path) -> None:
    from bestrq_jax.tasks.asr_lm import Borrowed
    from bestrq_jax.training.other_runs import open_other

    write_labels(spec, assets)
    if spec.startswith("asr"):
        scorer = "lm:decoding" if spec == "asr" else "lm:small"
        untrained_run(folder / "lm", scorer, {}, partial(write_labels, spec))
        Borrowed.of(open_other(folder / "lm")).store(assets)
