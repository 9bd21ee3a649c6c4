"""Reading a config file, its presets and the user's overrides. Imports no JAX."""

import copy
import difflib
import math
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.errors import UserError
from bestrq_jax.tasks import checks
from bestrq_jax.training import task_code

_PREFIX = "--config."
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", tuple: "a list, as 1,2"}


@dataclass
class Request:
    """A config, with how it was asked for."""

    config: ConfigDict
    name: str
    presets: list[str]
    preset_keys: set[str]
    overrides: dict[str, Any]
    known_presets: Sequence[str] = ()
    search: Any = field(default_factory=dict)
    """The file's `SEARCH`, unchecked."""

    @property
    def default_workdir(self) -> Path:
        return Path("runs", "-".join([self.name, *self.presets]))

    def overridden(self, overrides: Mapping[str, Any]) -> "Request":
        """A copy with more overrides, each a value or its text from a command line."""
        config = copy.deepcopy(self.config)
        typed = {key: parse_value(config, key, value) for key, value in overrides.items()}
        config.update_from_flattened_dict(_implied(typed) | typed)
        _locate_task(config, Path.cwd())
        _check(config)
        return replace(self, config=config, overrides=self.overrides | typed)


def read_config(spec: str, overrides: Mapping[str, Any] | None = None) -> Request:
    """`spec` is `FILE[:PRESET,...]`. An override is a value, or its text from a command line."""
    file, _, listed = spec.partition(":")
    path = _find(file)
    with task_code.own_lines(path):
        module = runpy.run_path(str(path))
        if "get_config" not in module:
            raise UserError(f"{file} is not a config: it has no get_config().")
        config, known = module["get_config"](), module.get("PRESETS", {})
    presets = [name.strip() for name in listed.split(",") if name.strip()]
    preset_keys: set[str] = set()
    for name in presets:
        if name not in known:
            raise UserError(f'{file} has no preset "{name}". It has {", ".join(known) or "none"}.')
        config.update_from_flattened_dict(known[name])
        preset_keys.update(known[name])
    folder = path.resolve().parent
    _locate_task(config, folder)
    name = folder.name if path.stem == "config" else path.stem
    request = Request(config, name, presets, preset_keys, {}, list(known), module.get("SEARCH", {}))
    return request.overridden(overrides or {})


def parse_overrides(words: Sequence[str]) -> dict[str, str]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    overrides, remaining = {}, list(words)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith(_PREFIX):
            raise UserError(f"{word} is not an option. Set a value with {_PREFIX}KEY=VALUE.")
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        if not value.strip():
            raise UserError(f"{_PREFIX}{key} is empty. Is a shell variable unset?")
        overrides[key] = value
    return overrides


def flatten(config: ConfigDict) -> dict[str, Any]:
    flat = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            flat.update({f"{name}.{key}": inner for key, inner in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def _implied(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What else a user means by these overrides."""
    follows = {
        "data.noise": ("augment.noise", True),
        "data.rir": ("augment.reverb", True),
        "train.seconds_per_update": ("train.rows_per_update", None),
        "train.rows_per_update": ("train.seconds_per_update", None),
    }
    return dict(follows[key] for key in follows if overrides.get(key) is not None)


def _locate_task(config: ConfigDict, folder: Path) -> None:
    if file := task_code.file_of(config.task):
        config.task = task_code.in_file(config.task, folder / file.expanduser())


def _find(file: str) -> Path:
    path = Path(file).expanduser()
    if path.is_file():
        return path
    folder = Path(str(resources.files("bestrq_jax.configs")))
    built_in = {config.stem: config for config in sorted(folder.glob("[a-z]*.py"))}
    if path.stem in built_in and path.parent in (Path(), Path("configs")):
        return built_in[path.stem]
    # The default first.
    names = ", ".join(f"configs/{name}.py" for name in sorted(built_in, key="bestrq".__ne__))
    raise UserError(f'there is no config file "{file}". The built-in ones are {names}.')


def parse_value(config: ConfigDict, key: str, value: Any) -> Any:
    known = flatten(config)
    if key not in known:
        same_name = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
        close = same_name or difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "The config file lists the keys."
        raise UserError(f"the config has no key {key}. {hint}")
    if not isinstance(value, str):
        return value
    if known[key] is None and value == "None":
        return None
    section, _, name = key.rpartition(".")
    kind = (config[section] if section else config).get_type(name)
    try:
        if kind is tuple:
            parts = value.strip("()[] ").split(",")
            return tuple(_from_text(type(known[key][0]), part) for part in parts)
        return _from_text(kind, value)
    except (ValueError, KeyError):
        raise UserError(f'{key} must be {_WANTED[kind]}, not "{value}".') from None


def _from_text(kind: type, text: str) -> Any:
    if kind is bool:
        return _TRUTH[text.lower()]
    if kind not in (int, float):
        return text
    # Through float, so that 3e5 is a count of steps.
    number = float(text)
    if not math.isfinite(number) or kind(number) != number:
        raise ValueError(text)
    return kind(number)


def _check(config: ConfigDict) -> None:
    """The keys that the loop reads. A task checks its own."""

    def train(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "train", names)

    train(checks.POSITIVE, "steps epochs seconds_per_update rows_per_update seconds_per_device")
    train(checks.POSITIVE, "epsilon clip_norm loss_scale max_skipped decay_steps")
    train(checks.POSITIVE, "log_every eval_every checkpoint_every checkpoint_minutes")
    train(checks.NOT_NEGATIVE, "learning_rate encoder_learning_rate warmup_steps weight_decay")
    train(checks.SHARE, "final_share anneal_factor encoder_anneal_factor")
    train(checks.one_of("adamw", "muon", "adadelta"), "optimiser")
    train(checks.one_of("constant", "noam", "linear", "newbob"), "schedule")
    if (config.train.seconds_per_update is None) == (config.train.rows_per_update is None):
        raise UserError("set one of train.seconds_per_update and train.rows_per_update.")
    train(checks.pair_of(checks.BELOW_ONE), "betas")
    train(checks.one_of("auto", "bf16", "fp16", "fp32"), "precision")
    checks.require(config, checks.Rule("from 0 to 2**32 - 1", lambda n: 0 <= n < 2**32), "", "seed")
    checks.require(config, checks.Rule("from 1 to 100", lambda n: 0 < n <= 100), "data", "buckets")
    checks.require(config, checks.NOT_NEGATIVE, "data", "min_seconds channel")
    checks.require(config, checks.POSITIVE, "data", "max_seconds")
    checks.require(config, checks.at_least(config, "data.min_seconds"), "data", "max_seconds")
    checks.require(config, checks.SHARE, "data", "max_bad_share")
