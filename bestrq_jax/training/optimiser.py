"""One update: AdamW, clipping, the loss scale, and skipping what is not finite."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from bestrq_jax.models.weights import Weights

OptimiserState = dict[str, Any]
"""Adam's `mu`, `nu` and `count`; the `loss_scale`; and counts of finite and skipped updates."""

_GROWTH_INTERVAL = 2000


def noam_rate(step: int, peak: float, warmup_steps: int) -> float:
    """The rate of update number `step`, counted from 1."""
    warmup = max(warmup_steps, 1)
    return peak * min(step / warmup, math.sqrt(warmup / step))


class Optimiser(NamedTuple):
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
        rate: Array,
        *,
        scaled: Array,
    ) -> tuple[Weights, OptimiserState, Array]:
        """`gradients` over `divisor` is the mean gradient, whose norm is returned too."""
        norm = optax.tree.norm(gradients) / divisor
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        factor = jnp.minimum(1, self.clip_norm / norm) / divisor
        clipped = jax.tree.map(lambda total: jnp.where(finite, total * factor, 0), gradients)
        # Decays of one keep the moments as they are. Choosing between old and new ones instead
        # would make XLA hold both.
        b1, b2 = (jnp.where(finite, beta, 1) for beta in self.betas)
        adamw = optax.adamw(rate, b1, b2, self.epsilon, weight_decay=self.weight_decay)
        before = {name: state[name] for name in ("mu", "nu", "count")}
        changes, inner = adamw.update(clipped, optax.tree.set(adamw.init(params), **before), params)
        moments = {name: optax.tree.get(inner, name) for name in ("mu", "nu")}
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
