"""One update: AdamW, Muon or Adadelta, clipping, the loss scale, and skipping what overflows."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from bestrq_jax.models.weights import Weights

OptimiserState = dict[str, Any]
"""Adam's `mu`, `nu` and `count`; the `loss_scale`; and counts of finite and skipped updates.

Adadelta keeps its mean squared changes in `mu`, and its mean squared gradients in `nu`.
"""

ENCODER = "encoder."
"""How the names of the weights start that take the second rate."""

_GROWTH_INTERVAL = 2000
_MUON_MATRIX = re.compile(r"encoder\.(projection|conformer\.layers\.\w+\.\w+)\.kernel")
_ADAM_SIZE = 0.2
"""The usual root mean square of AdamW's changes. At that size, Muon shares its rate and decay."""


class Optimiser(NamedTuple):
    optimiser: str
    encoder_learning_rate: float | None
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    clip_norm: float
    loss_scale: float

    @classmethod
    def of(cls, config: ConfigDict) -> "Optimiser":
        return cls(**{name: config.train[name] for name in cls._fields})

    def initial_state(self, params: Mapping[str, Any]) -> OptimiserState:
        counts = ("count", "finite_in_a_row", "skipped", "skipped_in_a_row")
        return {
            "mu": optax.tree.zeros_like(dict(params)),
            "nu": optax.tree.zeros_like(dict(params)),
            "loss_scale": jnp.float32(self.loss_scale),
            **{name: jnp.int32(0) for name in counts},
        }

    def update(
        self,
        params: Weights,
        state: OptimiserState,
        gradients: Weights,
        divisor: Array,
        loss: Array,
        rates: Float[Array, " 2"],
        *,
        scaled: Array,
    ) -> tuple[Weights, OptimiserState, Array]:
        """`gradients` over `divisor` is the mean gradient, whose norm is returned too."""
        apart = self.encoder_learning_rate is not None
        group = {name: int(apart and name.startswith(ENCODER)) for name in params}
        members = ([gradients[name] for name in params if group[name] == i] for i in range(2))
        norms = jnp.array([optax.tree.norm(each) / divisor for each in members])
        norm = jnp.hypot(*norms)
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        factors = jnp.minimum(1, self.clip_norm / norms) / divisor
        clipped = {
            name: jnp.where(finite, gradients[name] * factors[group[name]], 0) for name in params
        }
        changes, moments = self._changes(clipped, state, params, finite)
        changes = {name: change * rates[group[name]] for name, change in changes.items()}
        params = optax.tree.where(finite, optax.apply_updates(params, changes), params)

        finite_in_a_row = jnp.where(finite, state["finite_in_a_row"] + 1, 0)
        growth = jnp.where(finite, jnp.where(finite_in_a_row % _GROWTH_INTERVAL, 1, 2), 0.5)
        counts = {
            "count": state["count"] + finite,
            "loss_scale": state["loss_scale"] * jnp.where(scaled, growth, 1),
            "finite_in_a_row": finite_in_a_row,
            "skipped": state["skipped"] + ~finite,
            "skipped_in_a_row": jnp.where(finite, 0, state["skipped_in_a_row"] + 1),
        }
        return params, moments | counts, norm

    def _changes(
        self, gradients: Weights, state: OptimiserState, params: Weights, finite: Array
    ) -> tuple[Weights, OptimiserState]:
        """The changes at a rate of one, and the new moments."""
        # Decays of one keep the moments as they are. Choosing between old and new ones instead
        # would make XLA hold both.
        b1, b2 = (jnp.where(finite, beta, 1) for beta in self.betas)
        if self.optimiser == "adadelta":
            rule = optax.adadelta(1.0, b2, self.epsilon, weight_decay=self.weight_decay)
            names = {"mu": "e_x", "nu": "e_g"}
        else:
            rule = optax.adamw(1.0, b1, b2, self.epsilon, weight_decay=self.weight_decay)
            names = {"mu": "mu", "nu": "nu", "count": "count"}
        before = {theirs: state[ours] for ours, theirs in names.items()}
        changes, after = rule.update(gradients, optax.tree.set(rule.init(params), **before), params)
        moments = {name: optax.tree.get(after, names[name]) for name in ("mu", "nu")}
        if self.optimiser == "muon":
            for name in filter(_MUON_MATRIX.fullmatch, params):
                ahead = b1 * moments["mu"][name] + (1 - b1) * gradients[name]
                changes[name] = -(_orthogonalised(ahead) + self.weight_decay * params[name])
        return changes, moments


def _orthogonalised(matrices: Float[Array, "*layers inputs outputs"]) -> Array:
    """Each matrix with its singular values made about equal."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    rule = optax.contrib.scale_by_muon(beta=0, nesterov=False, weight_dimension_numbers=axes)
    size = _ADAM_SIZE * math.sqrt(max(matrices.shape[-2:]))
    return size * rule.update(matrices, rule.init(matrices))[0]
