"""Making Flax's own layers right in the loop. A model that has none of them is left as it is.

Random streams are no part of the weights: each call keys them anew from where training is, so a
resumed run draws what an unbroken one would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from bestrq_jax.console import warn
from bestrq_jax.errors import UserError
from bestrq_jax.models.hashing import Seed
from bestrq_jax.models.primitives import AXIS
from bestrq_jax.models.weights import weights_of
from bestrq_jax.tasks.protocol import Task


def builder(task: Task, dtype: DTypeLike) -> Callable[[nnx.Rngs], nnx.Module]:
    """Builds the task's model without the state of its random streams, which `in_mode` gives."""

    def build(rngs: nnx.Rngs) -> nnx.Module:
        model = task.build_model(rngs, dtype)
        for _, node in list(nnx.iter_graph(model)):
            if isinstance(node, nnx.RngStream):
                vars(node)["key_shape"] = node.key.shape
                del node.key, node.count
            elif type(node) is nnx.BatchNorm and node.axis_name in (None, AXIS):
                object.__setattr__(node, "__class__", _BatchNorm)
        _refuse_unnamed(model)
        return model

    return build


def in_mode(model: Any, seed: Seed | None = None) -> Any:
    """Sets a newly bound model up for a call of training or, without a `seed`, for evaluation."""
    model.eval() if seed is None else model.train()
    streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
    for index, stream in enumerate(streams):
        shape = vars(stream)["key_shape"]
        key = jax.random.fold_in(jax.random.key(0 if seed is None else seed), index)
        stream.key = nnx.RngKey(jax.random.split(key, shape) if shape else key, tag=stream.tag)
        stream.count = nnx.RngCount(jnp.zeros(shape, jnp.uint32), tag=stream.tag)
    return model


def _refuse_unnamed(model: nnx.Module) -> None:
    """Weights are saved by name, so each array needs to be a variable with exactly one."""
    for path, node in nnx.iter_modules(model):
        for key, value in vars(node).items():
            if isinstance(value, jax.Array | np.ndarray):
                name = _dotted((*path, key))
                raise UserError(f"the model's {name} is a bare array. Wrap it in nnx.Variable.")
    names = weights_of(model)
    for first, second, *_ in (map(_dotted, paths) for paths in nnx.find_duplicates(model)):
        if any(f"{name}.".startswith((f"{first}.", f"{second}.")) for name in names):
            raise UserError(f"the model's {first} and {second} are one. Keep it in one place.")


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


class _BatchNorm(nnx.BatchNorm):
    """Takes its statistics over all devices. Flax's are NaN on one that has only filler rows."""

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        if self.use_running_average if use_running_average is None else use_running_average:
            return super().__call__(x, True)
        if mask is None:
            warn("nnx.BatchNorm was given no mask=, so padding and filler rows count in it.")
        real = jnp.broadcast_to(True if mask is None else mask, x.shape)
        axes = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        count = lax.psum(real.sum(axes, jnp.float32), AXIS)

        def average(values: Array) -> Array:
            total = lax.psum(jnp.where(real, values, 0).sum(axes, jnp.float32), AXIS)
            return total / jnp.maximum(count, 1)

        mean = average(x)
        found = mean, average(jnp.square(x - jnp.expand_dims(mean, axes)))
        running = self.mean[...], self.var[...]
        self.mean[...], self.var[...] = found
        y = super().__call__(x, True)
        share = jnp.where(count > 0, 1 - self.momentum, 0)
        for variable, old, new in zip((self.mean, self.var), running, found, strict=True):
            variable[...] = old + share * (new - old)
        return y
