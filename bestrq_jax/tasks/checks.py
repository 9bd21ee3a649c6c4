"""Range checks on config values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from bestrq_jax.errors import UserError


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


POSITIVE = Rule("above 0", lambda value: value > 0)
NOT_NEGATIVE = Rule("0 or more", lambda value: value >= 0)
ONE_OR_MORE = Rule("1 or more", lambda value: value >= 1)
CROP = Rule("0.1 or more", lambda seconds: seconds >= 0.1)
SHARE = Rule("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", choices.__contains__)


def pair_of(rule: Rule) -> Rule:
    return Rule(
        f"two numbers, each {rule.wanted}",
        lambda pair: len(pair) == 2 and all(map(rule.holds, pair)),
    )


def at_least(config: ConfigDict, key: str) -> Rule:
    return Rule(f"at least {key} ({config[key]})", lambda value: value >= config[key])


def require(config: ConfigDict, rule: Rule, section: str, names: str) -> None:
    """Checks each of the space-separated `names` in `section` that has a value."""
    for name in names.split():
        key = f"{section}.{name}".lstrip(".")
        if config[key] is not None and not rule.holds(config[key]):
            raise UserError(f"{key} is {config[key]}, but must be {rule.wanted}.")
