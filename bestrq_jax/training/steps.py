"""The compiled functions of training: accumulate a call's gradients, apply them, evaluate.

Each device adds up its own gradients over an update's calls, so the devices meet once an update.
Sharded parameters are the exception: every call gathers them and scatters their gradients.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, UInt32
from ml_collections import ConfigDict

from bestrq_jax.data.loader import TALLY
from bestrq_jax.models.hashing import Seed, derive, mix
from bestrq_jax.models.primitives import AXIS, jit
from bestrq_jax.models.weights import Skeleton, Weights, weights_of
from bestrq_jax.tasks.protocol import SHARED, Metric, Seeds, Task
from bestrq_jax.training.devices import DTYPES, Devices, resolve_precision, with_shardings
from bestrq_jax.training.flax_layers import builder, in_mode
from bestrq_jax.training.optimiser import Optimiser, OptimiserState
from bestrq_jax.training.other_runs import open_other

REQUESTS = 2
"""The kinds of request that a process can make of all: to stop, and to save."""


class Sums(NamedTuple):
    """What calls add up besides gradients."""

    metrics: dict[str, Metric]
    tally: Float[Array, "*devices tallied"]


class Outcome(NamedTuple):
    """What the host learns of an update; the same on every process."""

    sums: Sums
    requests: Float[Array, " kinds"]
    """The sum of what each device's process asked for."""
    gradient_norm: Float[Array, ""]
    counters: dict[str, Array]


class Steps:
    def __init__(self, task: Task, config: ConfigDict, devices: Devices) -> None:
        self.task, self.devices = task, devices
        self.optimiser = optimiser = Optimiser.of(config)
        self.precision = precision = resolve_precision(config.train.precision)
        self.scaled, shard = precision == "fp16", config.train.shard
        self._build = builder(task, DTYPES[precision])
        self.skeleton = Skeleton(self._build, task.frozen)
        params, frozen = self.skeleton.partition(self.skeleton.shapes)
        self._axes = {
            name: devices.split_axis(like.shape) if shard else None for name, like in params.items()
        }
        self._placed = {name: devices.along(axis) for name, axis in self._axes.items()}
        # A device's own gradient of a whole parameter is one slice of a stack.
        # Changes to running statistics are added up in the same way.
        self._axes |= dict.fromkeys(sorted(self.skeleton.running))
        self._summed = {name: devices.along(axis or 0) for name, axis in self._axes.items()}
        self._placed_weights = self._placed | dict.fromkeys(frozen, devices.replicated)
        state = jax.eval_shape(optimiser.initial_state, params)
        self._placed_state: dict[str, Any] = dict.fromkeys(state, devices.replicated)
        self._placed_state.update(mu=self._placed, nu=self._placed)
        self.abstract_weights = with_shardings(self.skeleton.shapes, self._placed_weights)
        self.abstract_state = with_shardings(state, self._placed_state)

        self.initial_weights = jax.jit(self._initial_weights, out_shardings=self._placed_weights)
        self.initial_state = jax.jit(
            lambda: optimiser.initial_state(params), out_shardings=self._placed_state
        )
        self.zero_gradients = jax.jit(self._zero_gradients, out_shardings=self._summed)
        self.accumulate = jit(self._accumulate, donate_argnames="gradients")
        self.evaluate = jit(self._evaluate, static_argnames="final")
        results = (self._placed_weights, self._placed_state, devices.replicated)
        self.apply = jit(self._apply, donate_argnames=("weights", "state"), out_shardings=results)

    def put(self, weights: Mapping[str, Any]) -> Weights:
        """Places weights that every process holds alike, or that are in place already."""
        return jax.device_put(dict(weights), self._placed_weights)

    def shared(self, final: bool) -> Weights:
        """The last argument of `evaluate`, still on the host."""
        return self.task.shared(open_other) if final else {}

    def _initial_weights(self, seed: UInt32[Array, ""]) -> Weights:
        return weights_of(self._build(nnx.Rngs(jax.random.key(seed))))

    def _zero_gradients(self) -> Weights:
        stacked = {
            name: (self.devices.count,) * (axis is None) for name, axis in self._axes.items()
        }
        shapes = self.skeleton.shapes
        return {name: jnp.zeros(lead + shapes[name].shape) for name, lead in stacked.items()}

    def _on_each_device(self, function: Any, inputs: tuple, outputs: Any) -> Any:
        inputs, outputs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        return jax.shard_map(
            function, mesh=self.devices.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def _model(self, weights: Weights, seed: Seed | None = None) -> Any:
        whole = {
            name: value if axis is None else lax.all_gather(value, AXIS, axis=axis, tiled=True)
            for name, value in weights.items()
            for axis in [self._axes.get(name)]
        }
        return in_mode(self.skeleton.bind(whole), seed)

    def _accumulate(
        self,
        weights: Weights,
        gradients: Weights,
        batch: Mapping[str, Array],
        loss_scale: Float[Array, ""],
        where: UInt32[Array, " 4"],
    ) -> tuple[Weights, Sums]:
        """`where` is the seed, the step, the call's number and the epoch. Sums stay on devices.

        Call 0 replaces `gradients`. Clearing them in `apply` would make XLA hold them twice.
        """

        def on_device(
            weights: Weights, gradients: Weights, batch: Any, loss_scale: Array, where: Array
        ) -> tuple[Weights, Sums]:
            update = derive(mix(where[0]), where[1])
            call = derive(derive(update, where[2]), lax.axis_index(AXIS))

            def loss(params: Weights) -> tuple[Array, tuple[dict[str, Metric], Weights]]:
                model = self._model(weights | params, call)
                metrics = self.task.loss(model, batch, Seeds(update, call, where[3]))
                scaled = metrics["loss"].total * (loss_scale if self.scaled else 1)
                return scaled, (metrics, weights_of(model, nnx.BatchStat))

            params = self.skeleton.partition(weights)[0]
            new, (metrics, running) = jax.grad(loss, has_aux=True)(params)
            weight, sums = metrics["loss"].weight, Sums(metrics, batch[TALLY].sum(0))
            new |= {name: weight * (value - weights[name]) for name, value in running.items()}
            added = {name: jnp.where(where[2], gradients[name], 0) + new[name] for name in new}
            return added, jax.tree.map(lambda x: x[None], sums)

        by_row, same = self.devices.by_row, self.devices.replicated
        inputs = (self._placed_weights, self._summed, by_row, same, same)
        mapped = self._on_each_device(on_device, inputs, (self._summed, by_row))
        return mapped(weights, gradients, batch, loss_scale, where)

    def _evaluate(
        self, weights: Weights, batch: Mapping[str, Array], final: bool, shared: Weights
    ) -> tuple[Sums, Any]:
        """The sums over all devices, and each row's prediction."""

        def on_device(weights: Weights, batch: Any, shared: Weights) -> tuple[Sums, Any]:
            batch = batch | {SHARED: shared} if shared else batch
            metrics, predictions = self.task.predict(self._model(weights), batch, final)
            return lax.psum(Sums(metrics, batch[TALLY].sum(0)), AXIS), predictions

        by_row, same = self.devices.by_row, self.devices.replicated
        inputs, outputs = (self._placed_weights, by_row, same), (same, by_row)
        return self._on_each_device(on_device, inputs, outputs)(weights, batch, shared)

    def _apply(
        self,
        weights: Weights,
        state: OptimiserState,
        gradients: Weights,
        sums: Sums,
        requests: Float[Array, "devices kinds"],
        rates: Float[Array, " 2"],
    ) -> tuple[Weights, OptimiserState, Outcome]:
        def add_up(own: Any) -> Any:
            own = jax.tree.map(lambda x: x[0], own)
            # A reduction copies its operands, even on one device.
            return lax.psum(own, AXIS) if self.devices.count > 1 else own

        stacked = {name: gradients[name] for name, axis in self._axes.items() if axis is None}
        reduce = self._on_each_device(add_up, (self.devices.by_row,), self.devices.replicated)
        reduced, sums, requests = reduce((stacked, sums, requests))
        loss = sums.metrics["loss"]
        divisor = loss.weight * (state["loss_scale"] if self.scaled else 1)
        # An update of filler rows alone is skipped too, but says nothing about the loss scale.
        scaled = self.scaled & (loss.weight > 0)
        params = self.skeleton.partition(weights)[0]
        # Muon's products need no more than TF32, unless fp32 was asked for.
        with jax.default_matmul_precision("highest" if self.precision == "fp32" else None):
            params, state, norm = self.optimiser.update(
                params, state, gradients | reduced, divisor, loss.total, rates, scaled=scaled
            )
        for name in self.skeleton.running:
            change = jnp.where(state["skipped_in_a_row"] > 0, 0, reduced[name] / loss.weight)
            params[name] = weights[name] + change
        counters = {name: state[name] for name in ("loss_scale", "skipped", "skipped_in_a_row")}
        return weights | params, state, Outcome(sums, requests, norm, counters)


def add_on_host(total: Sums | None, more: Sums) -> Sums:
    """In float64, so that long sums stay exact."""
    more = jax.tree.map(lambda x: np.asarray(x, np.float64), more)
    return more if total is None else jax.tree.map(np.add, total, more)
