"""Name tables, which pair a model's arrays with PyTorch's keys, and the walk in each direction.

A PyTorch key here starts with the name of its file: `linear.w.bias` is `w.bias` in `linear.ckpt`.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bestrq_jax.console import some
from bestrq_jax.errors import UserError

Shape = tuple[int, ...]
Arrays = dict[str, np.ndarray]
Shaped = Mapping[str, Any]
"""Anything that has a `shape`, by our names."""

LAYER = "{layer}"
"""Stands for the index in a key, where our array stacks all layers on its first axis."""

_some = partial(some, most=3)
_WRONG_KIND = "It is incomplete, or of another kind of model."


class Layout(NamedTuple):
    """PyTorch's array is ours with its axes in the order `axes`, then reshaped."""

    axes: Shape | None = None
    reshaped: Callable[[Shape], Shape] = lambda shape: shape

    def torch_shape(self, ours: Shape) -> Shape:
        return self.reshaped(self._permuted(ours))

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        permuted = array.transpose(self.axes) if self.axes else array
        # Safetensors would write a transposed view in the order of its memory.
        return np.array(permuted.reshape(self.torch_shape(array.shape)), order="C")

    def from_torch(self, array: np.ndarray, ours: Shape) -> np.ndarray:
        permuted = array.reshape(self._permuted(ours))
        return permuted.transpose(np.argsort(self.axes)) if self.axes else permuted

    def _permuted(self, ours: Shape) -> Shape:
        return tuple(ours[axis] for axis in self.axes) if self.axes else ours


TRANSPOSED = Layout((1, 0))


class Pair(NamedTuple):
    ours: str
    theirs: str
    layout: Layout = Layout()


class Constant(NamedTuple):
    """A buffer that PyTorch stores and we compute."""

    theirs: str
    make: Callable[[Shaped], np.ndarray]


class Table(NamedTuple):
    pairs: Sequence[Pair]
    """In the order in which PyTorch lists the parameters, as its optimisers number them so."""
    constants: Sequence[Constant] = ()

    def only(self, names: Collection[str]) -> "Table":
        """The table for some of our arrays, such as those that have gradients."""
        return Table([pair for pair in self.pairs if pair.ours in names])

    def torch_shapes(self, shapes: Shaped) -> dict[str, Shape]:
        paired = {key: pair.layout.torch_shape(shape) for pair, key, _, shape in self._walk(shapes)}
        return paired | {key: make(shapes).shape for key, make in self.constants}

    def to_torch(self, weights: Shaped) -> Arrays:
        _require_names("the model", weights, [pair.ours for pair in self.pairs], str)
        arrays = {name: np.asarray(value) for name, value in weights.items()}
        paired = {
            key: pair.layout.to_torch(arrays[pair.ours][index])
            for pair, key, index, _ in self._walk(arrays)
        }
        return paired | {key: make(arrays) for key, make in self.constants}

    def from_torch(self, tensors: Arrays, shapes: Shaped, source: str = "the checkpoint") -> Arrays:
        """Our arrays, of the shapes and types in `shapes`. Errors speak of `source`."""
        _require_names("the model", shapes, [pair.ours for pair in self.pairs], str)
        expected = self.torch_shapes(shapes)
        _require_names(source, tensors, expected, describe)
        if misshapen := [
            f"{describe(key)} is {tensors[key].shape}, not {shape}"
            for key, shape in expected.items()
            if tensors[key].shape != shape
        ]:
            raise UserError(f"{source} does not fit the model: {_some(misshapen)}.")
        weights = {name: np.empty(like.shape, like.dtype) for name, like in shapes.items()}
        for pair, key, index, shape in self._walk(shapes):
            weights[pair.ours][index] = pair.layout.from_torch(tensors[key], shape)
        return weights

    def _walk(self, shapes: Shaped) -> Iterator[tuple[Pair, str, Any, Shape]]:
        """Each PyTorch key in order, with the index and shape of its part of our array."""
        for stacked, group in itertools.groupby(self.pairs, lambda pair: LAYER in pair.theirs):
            pairs = [(pair, tuple(shapes[pair.ours].shape)) for pair in group]
            if not stacked:
                yield from ((pair, pair.theirs, ..., shape) for pair, shape in pairs)
                continue
            for layer, (pair, shape) in itertools.product(range(pairs[0][1][0]), pairs):
                yield pair, pair.theirs.format(layer=layer), layer, shape[1:]


def under(ours: str, theirs: str, *pairs: Pair) -> list[Pair]:
    """The pairs of a submodule, with its two names put in front."""
    return [Pair(f"{ours}.{pair.ours}", f"{theirs}.{pair.theirs}", pair.layout) for pair in pairs]


def linear(ours: str, theirs: str, layout: Layout = TRANSPOSED) -> list[Pair]:
    """A kernel and its bias. A convolution differs only in `layout`."""
    return under(ours, theirs, Pair("kernel", "weight", layout), Pair("bias", "bias"))


def layer_norm(ours: str, theirs: str) -> list[Pair]:
    return under(ours, theirs, Pair("scale", "weight"), Pair("bias", "bias"))


def by_file(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """One state dict for each file."""
    files: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        file, _, inner = key.partition(".")
        files.setdefault(file, {})[inner] = tensor
    return files


def common_size(tensors: Arrays, keys: Sequence[str], axis: int, source: str) -> int:
    """The size that `keys` share on `axis`. Asking several keeps one bad tensor from setting it."""
    holders: dict[int, list[str]] = {}
    for key in keys:
        if key in tensors and tensors[key].ndim > axis and tensors[key].size:
            holders.setdefault(tensors[key].shape[axis], []).append(key)
    if not holders:
        raise UserError(f"{source} has no usable {describe(keys[0])}. {_WRONG_KIND}")
    if len(holders) > 1:
        shapes = [f"{describe(key)} is {tensors[key].shape}" for key, *_ in holders.values()]
        raise UserError(f"{source} holds tensors that do not fit together: {_some(shapes)}.")
    return next(iter(holders))


def describe(key: str) -> str:
    file, _, inner = key.partition(".")
    return f"{inner} (in {file})"


def _require_names(
    source: str, found: Collection[str], expected: Collection[str], show: Callable[[str], str]
) -> None:
    missing = [show(name) for name in expected if name not in found]
    extra = [show(name) for name in found if name not in expected]
    faults = [f"lacks {_some(missing)}"] * bool(missing)
    faults += [f"has the unknown {_some(extra)}"] * bool(extra)
    if faults:
        raise UserError(f"{source} {', and '.join(faults)}. {_WRONG_KIND}")
