"""Making a run from a SpeechBrain checkpoint."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.console import say, warn
from bestrq_jax.errors import UserError
from bestrq_jax.models.weights import Skeleton
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.torch_compat import hub, normaliser
from bestrq_jax.torch_compat.conformer import ConformerConverter
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Table
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.config import Request
from bestrq_jax.training.optimiser import Optimiser, OptimiserState
from bestrq_jax.training.run import Run
from bestrq_jax.training.schedule import noam_rate
from bestrq_jax.training.task_code import task_class
from bestrq_jax.training.units import AUDIO, units_of

_NORMALISATION = "model.normalisation"
_TO_STREAM = "To stream, import it as it is, then train :streaming with init_from."


def import_run(
    source: str | os.PathLike[str],
    request: Request,
    out: str | os.PathLike[str],
    *,
    command: str = "",
) -> None:
    """The request's config takes the checkpoint's sizes and features, and loses its data."""
    target, config = Path(out).expanduser().resolve(), request.config
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists. Give a new or empty folder as --out.")
    kind = task_class(config.task, trust_code=True)
    if not (converter := kind.converter):
        raise UserError(f"SpeechBrain has no model of {request.name} to import.")
    if config.get("lm"):
        raise UserError("an import takes the lm.ckpt in its source. Drop --config.lm.")
    folder = hub.folder_of(source, getattr(converter, "needs", hub.ANY_MODEL))
    origin = Source(folder, config.get("tokenizer"))
    with _staged(target) as run:
        presets, imported = request.presets, str(origin.folder)
        run.claim(config=request.name, presets=presets, command=command, imported=imported)
        tensors, values = converter.read(origin, run.assets)
        _adopt(request, kind, values, origin.folder)
        _adopt_features(request, kind, origin, tensors)
        # Without data, the first training command is free to set everything but the architecture.
        config.data.train = config.init_from = None
        task = kind(config, run.assets)
        skeleton = Skeleton(lambda rngs: task.build_model(rngs, jnp.float32))
        weights = converter.weights(tensors, config, skeleton.shapes, origin, run.assets)
        del tensors
        step, items, moments = 0, {"model": weights}, ""
        if converter.resumable:
            step, items["optimiser"] = _optimiser(origin, converter.table(config), config, skeleton)
            kept = "with" if items["optimiser"]["count"] else "without"
            moments = f" at step {step:,}, {kept} Adam's moments"
        run.write_config(config)
        checkpoints = Checkpoints(run.checkpoints)
        checkpoints.save(Progress(step=step, position=0), **items)
        checkpoints.wait()
    say(f"Imported {origin.folder} as {target}:")
    say(f"{sum(weights[name].size for name in skeleton.trained):,} parameters{moments}.")


def _is_chosen(request: Request, kind: type[Task], key: str) -> bool:
    """A preset's sizes yield to the tensors', but its features were asked for."""
    return key in request.overrides or (key in kind.adaptable and key in request.preset_keys)


def _adopt(request: Request, kind: type[Task], values: dict[str, Any], where: Path) -> None:
    # No weights depend on a search's settings, so the user's win.
    own = {key for key in request.overrides if key.startswith("decode.")}
    values = {key: value for key, value in values.items() if key not in own}
    for key, value in values.items():
        if _is_chosen(request, kind, key) and request.config[key] != value:
            remedy = _TO_STREAM if request.config[key] == "fixed" else "Drop the override."
            raise UserError(
                f"{key} is {request.config[key]} here, but {value} in {where}. {remedy}"
            )
    request.config.update_from_flattened_dict(values)


def _adopt_features(request: Request, kind: type[Task], origin: Source, tensors: Arrays) -> None:
    settings = {}
    assert kind.converter
    if path := origin.hyperparams():
        settings = kind.converter.settings(path)
        _adopt(request, kind, settings, path)
    elif units_of(request.config) is AUDIO:
        say("No hyperparams.yaml came with the checkpoint, so the config's features are assumed.")
    if not isinstance(kind.converter, ConformerConverter):
        return
    has_statistics = np.any(tensors.get(normaliser.COUNT, 0))
    known = _NORMALISATION in settings or _is_chosen(request, kind, _NORMALISATION)
    # In SpeechBrain, only a global normaliser gathers statistics.
    if has_statistics and not known:
        request.config.model.normalisation = "fixed"
        say(
            "Its normaliser holds statistics, so they are used. If it was trained with norm_type:"
            f" sentence, import it with --config.{_NORMALISATION}=utterance."
        )
    if request.config.model.normalisation == "fixed" and not has_statistics:
        raise UserError(
            f"{_NORMALISATION} is fixed, but {origin.folder} has no statistics in normalizer.ckpt."
            f" {_TO_STREAM}"
        )


def _optimiser(
    origin: Source, table: Table, config: ConfigDict, skeleton: Skeleton
) -> tuple[int, OptimiserState]:
    params, _ = skeleton.partition(skeleton.shapes)
    state, step = Optimiser.of(config).initial_state(params), origin.noam_step()
    adam = origin.adam(table.only(params), params)
    if adam is None:
        return step or 0, state
    step = adam.updates if step is None else step
    rate = noam_rate(max(step, 1), config.train.learning_rate, config.train.warmup_steps)
    if not math.isclose(rate, adam.rate, rel_tol=0.01):
        warn(
            f"the checkpoint's learning rate is {adam.rate:.3g}, but this config gives {rate:.3g}"
            f" at step {step:,}. To keep it, set train.learning_rate and train.warmup_steps."
        )
    return step, state | {"mu": adam.mu, "nu": adam.nu, "count": jnp.int32(adam.updates)}


@contextmanager
def _staged(target: Path) -> Iterator[Run]:
    """A run in a hidden folder, which becomes `target` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
        run = Run(Path(folder, target.name))
        yield run
        run.path.rename(target)
