"""A search's space: what each key may be, from a config's `SEARCH` and from `--space`."""

import ast
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.training.config import Request, parse_value

Dimension = CategoricalDistribution | FloatDistribution | IntDistribution
Space = dict[str, Dimension]
Point = dict[str, Any]
"""A value for each key of a space. A tuple is held as its text."""

_FORMS = 'Give [choices], (low, high) or (low, high, "log"); in --space also A,B or LOW:HIGH:log.'


def read_space(request: Request, flags: Sequence[str]) -> Space:
    """A flag adds a key or replaces its range. A key that the user has set is not searched."""
    if not isinstance(request.search, Mapping):
        raise UserError(f"SEARCH must be a dict by config key. {_FORMS}")
    given = dict(map(_from_flag, flags))
    if both := sorted(given.keys() & request.overrides.keys()):
        raise UserError(f"{both[0]} has both a --space and a value. Drop one of them.")
    for key in sorted(request.search.keys() & request.overrides.keys()):
        say(f"{key} stays at {as_text(request.overrides[key])}, as given, and is not searched.")
    wanted = {key: each for key, each in request.search.items() if key not in request.overrides}
    if not (wanted := wanted | given):
        raise UserError(
            "there is nothing to search. Give the config file a SEARCH, or pass, for one,"
            " --space train.learning_rate=1e-4:1e-2:log."
        )
    return {key: _dimension(request, str(key), values) for key, values in wanted.items()}


def as_text(value: Any) -> str:
    """As it would follow `--config.KEY=`."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def at(request: Request, point: Point) -> Request:
    return request.overridden({key: as_text(value) for key, value in point.items()})


def size(space: Space) -> float:
    return math.prod(map(_count, space.values()))


def value_at(dimension: Dimension, share: float) -> Any:
    """From the first or lowest value at 0, to the last or highest at 1."""
    if isinstance(dimension, CategoricalDistribution):
        return dimension.choices[round(share * (len(dimension.choices) - 1))]
    value = (1 - share) * dimension.low + share * dimension.high
    return round(value) if isinstance(dimension, IntDistribution) else value


def describe(dimension: Dimension) -> str:
    if isinstance(dimension, CategoricalDistribution):
        return " | ".join(map(str, dimension.choices))
    return f"{dimension.low} to {dimension.high}" + ", log" * dimension.log


def _count(dimension: Dimension) -> float:
    if isinstance(dimension, CategoricalDistribution):
        return len(dimension.choices)
    if isinstance(dimension, IntDistribution):
        return dimension.high - dimension.low + 1
    return math.inf


def _from_flag(flag: str) -> tuple[str, Any]:
    key, _, text = (part.strip() for part in flag.partition("="))
    if text.startswith(("[", "(")):
        with suppress(ValueError, SyntaxError):
            return key, ast.literal_eval(text)
    elif ":" in text:
        return key, tuple(text.split(":"))
    elif text:
        return key, [part.strip() for part in text.split(",")]
    raise UserError(f'cannot read --space "{flag}" as KEY=RANGE. {_FORMS}')


def _dimension(request: Request, key: str, values: Any) -> Dimension:
    def typed(value: Any) -> Any:
        if not (text := as_text(value)).strip():
            raise UserError(f"the space of {key} has an empty value. Is a shell variable unset?")
        value = parse_value(request.config, key, text)
        return as_text(value) if isinstance(value, tuple) else value

    if key == "task":
        raise UserError("the task cannot be searched, since it decides the objective.")
    if isinstance(values, list) and values:
        return CategoricalDistribution(list(dict.fromkeys(map(typed, values))))
    if isinstance(values, tuple) and len(values) > 1 and values[2:] in ((), ("log",)):
        low, high, log = typed(values[0]), typed(values[1]), len(values) == 3
        if {type(low), type(high)} not in ({int}, {float}):
            raise UserError(f"{key} is not a number, so its space must be a list of choices.")
        if not low < high or (log and low <= 0):
            rule = "0 < low < high" if log else "low < high"
            raise UserError(f"the space of {key} is from {low} to {high}, but needs {rule}.")
        return (IntDistribution if type(low) is int else FloatDistribution)(low, high, log=log)
    raise UserError(f"the space of {key} is {values!r}. {_FORMS}")
