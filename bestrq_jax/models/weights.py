"""A model as two halves: its structure, and its arrays by name."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

Weights = dict[str, Any]
"""Arrays by dotted name, as `encoder.projection.kernel`."""


def weights_of(model: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> Weights:
    flat = nnx.to_flat_state(nnx.state(model, kind))
    return {".".join(map(str, path)): variable.get_value() for path, variable in flat}


class Skeleton:
    """A model's structure and shapes, found without drawing any weights."""

    def __init__(
        self, build: Callable[[nnx.Rngs], nnx.Module], frozen: tuple[str, ...] = ()
    ) -> None:
        """Parameters whose names start with one of `frozen` are not trained."""
        model = jax.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = weights_of(model)
        self.parameters = frozenset(weights_of(model, nnx.Param))
        self.trained = frozenset(name for name in self.parameters if not name.startswith(frozen))
        self.running = frozenset(weights_of(model, nnx.BatchStat))

    def bind(self, weights: Mapping[str, Any]) -> Any:
        """The model that holds `weights`. Cheap enough to call inside `jax.jit`."""
        leaves = [weights[name] for name in self.shapes]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))

    def partition(self, weights: Mapping[str, Any]) -> tuple[Weights, Weights]:
        """The trained parameters, and the rest."""
        trained = {name: value for name, value in weights.items() if name in self.trained}
        return trained, {name: value for name, value in weights.items() if name not in trained}
