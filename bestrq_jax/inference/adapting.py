"""The command that makes a run able to stream."""

import shlex
from importlib import import_module
from typing import Any

from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.config import flatten
from bestrq_jax.training.saved import Saved
from bestrq_jax.training.task_code import task_class

_SHARE = 0.1
# A run stores what its own machine chose for these, which the next one should choose anew.
_RESOLVED = ("train.precision", "train.seconds_per_device")


def adaptation_command(saved: Saved) -> str:
    """Trains on from `saved` with causal features, on its data and with its settings."""
    meta, stored = saved.run.meta(), flatten(saved.config)
    # Always the built-in config, as a run's own file may be gone, and must not be executed.
    name = "ctc" if "decode.beam" in stored else "bestrq"
    module = import_module(f"bestrq_jax.configs.{name}")
    presets = [each for each in meta["presets"] if each in module.PRESETS and each != "streaming"]
    presets.append("streaming")
    config = module.get_config()
    for preset in presets:
        config.update_from_flattened_dict(module.PRESETS[preset])

    # The whole schedule is shortened alike, so that it ends at the rate that the run ended at.
    steps = Checkpoints(saved.run.checkpoints).steps()[-1] or stored["train.steps"]
    values: dict[str, Any] = {
        "init_from": saved.run.path,
        "data.train": stored["data.train"] or "FOLDER",
        "train.steps": max(1, round(_SHARE * steps)),
        "train.warmup_steps": round(_SHARE * stored["train.warmup_steps"]),
    }
    if stored["train.decay_steps"]:
        values["train.decay_steps"] = values["train.steps"]
    dropped = {*values, *task_class(stored["task"], trust_code=True).architecture}
    dropped.update(key for key in _RESOLVED if key not in meta["command"])
    if not stored["model.chunk_probability"]:
        dropped.add("model.chunk_probability")
    for key, default in flatten(config).items():
        if key not in dropped and stored.get(key) not in (None, default):
            values[key] = stored[key]
    return shlex.join(
        [
            *("python", "-m", "bestrq_jax.main"),
            *("--config", f"configs/{name}.py:{','.join(presets)}"),
            *("--workdir", f"{saved.run.path}-streaming"),
            *(f"--config.{key}={_text(value)}" for key, value in values.items()),
        ]
    )


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
