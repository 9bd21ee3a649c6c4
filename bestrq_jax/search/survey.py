"""What the task makes of a space, found before any trial and without training."""

import random
from pathlib import Path
from typing import NamedTuple

from optuna.distributions import CategoricalDistribution

from bestrq_jax.errors import UserError
from bestrq_jax.search.space import Point, Space, at, value_at
from bestrq_jax.training import task_code
from bestrq_jax.training.config import Request

_TRIES = 30


class Survey(NamedTuple):
    best_by: str
    controls: list[Point]
    """The lowest and the highest point that the task was seen to accept."""


def survey(request: Request, space: Space, assets: Path, *_: object) -> Survey:
    """Refuses a choice, or an end of a range, that the task takes with no values of the others."""
    kind, rng = task_code.task_class(request.config.task, trust_code=True), random.Random(0)
    accepted: list[tuple[float, Point, str]] = []

    def complaint(shares: dict[str, float]) -> UserError | None:
        point = {key: value_at(space[key], share) for key, share in shares.items()}
        try:
            with task_code.own_lines(task_code.file_of(request.config.task)):
                best_by = kind(at(request, point).config, assets).best_by
        except UserError as error:
            return error
        accepted.append((sum(shares.values()), point, best_by))
        return None

    others = [dict.fromkeys(space, 0.0), dict.fromkeys(space, 1.0)]
    others += [{key: rng.random() for key in space} for _ in range(_TRIES)]
    complaints = [complaint(shares) for shares in others]
    if not accepted:
        raise UserError(str(complaints[0]))
    for key, dimension in space.items():
        count = len(dimension.choices) if isinstance(dimension, CategoricalDistribution) else 2
        usable = [each for each, error in zip(others, complaints, strict=True) if not error]
        for share in (index / max(count - 1, 1) for index in range(count)):
            if all(complaint(shares | {key: share}) for shares in others + usable):
                raise UserError(
                    f"no trial can have {key}={value_at(dimension, share)}, which is in the space:"
                    f" {complaint(usable[0] | {key: share})}"
                )
    objectives = sorted({best_by for *_, best_by in accepted})
    if len(objectives) > 1:
        raise UserError(f"the space changes the objective: {' or '.join(objectives)}. Narrow it.")
    ends = (pick(accepted, key=lambda each: each[0])[1] for pick in (min, max))
    return Survey(objectives[0], list(ends))
