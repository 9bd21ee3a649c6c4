"""Models whose weights NumPy draws, which compiles nothing and leaves no array at its default."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.weights import Skeleton

quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""At these sizes, compiling takes all the time."""


def skeleton_of(build, dtype=jnp.float32):
    """`build` takes the keywords `dtype` and `init`."""
    return Skeleton(lambda _: build(dtype=dtype, init=Initialiser(jnp.uint32(0))))


def draw(skeleton, seed=0, gain=1.0):
    rng = np.random.default_rng(seed)

    def one(name, shape):
        if name.endswith(("scale", "variance", "std", "frames")):
            return rng.uniform(0.5, 1.5, shape)
        if name.endswith("kernel"):
            return (rng.random(shape, "f") - 0.5) * (gain * math.sqrt(12 / math.prod(shape[:-1])))
        return rng.normal(0, 0.3 if name.endswith(("bias", "mean")) else 1, shape)

    return {name: np.float32(one(name, like.shape)) for name, like in skeleton.shapes.items()}


def parameter_count(skeleton):
    return sum(skeleton.shapes[name].size for name in skeleton.trained)


def assert_same_gradients(table, gradients, module, prefix):
    """To 1e-4 of each tensor's largest element, and with the parameters in PyTorch's order."""
    ours = table.only(gradients).to_torch(gradients)
    theirs = {f"{prefix}.{name}": value.grad.numpy() for name, value in module.named_parameters()}
    assert list(ours) == list(theirs)
    # A bias before a batch norm has no gradient but rounding.
    floor = 1e-5 * max(np.abs(value).max() for value in theirs.values())
    for name, value in theirs.items():
        tolerance = 1e-4 * np.abs(value).max() + floor
        np.testing.assert_allclose(ours[name], value, atol=tolerance, rtol=0, err_msg=name)
