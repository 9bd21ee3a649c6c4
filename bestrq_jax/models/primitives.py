"""The operations that take the time, each with the backward pass that XLA runs fastest.

Arrays between operations are fp32. Only the operands of products take the model's `dtype`.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

AXIS = "data"
"""The name of the axis along which training spreads a batch over devices."""

# XLA leaves half of an AVX-512 register unused unless told. Other back ends ignore this.
_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ >= (0, 11):
    # An FFT there waits for the thread pool that it runs in, so a few at once hang for good.
    # Products and fused loops keep their threads.
    _OPTIONS["xla_cpu_multi_thread_eigen"] = False
jit = partial(jax.jit, compiler_options=_OPTIONS)
"""`jax.jit`, for the outermost function that runs a model."""


def product(a: Array, b: Array) -> Array:
    """With an fp32 result. Operands in fp32 are never rounded to TF32."""
    # An fp32 result is also what makes a CPU use its bf16 instructions.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)


def unfused(function: Callable[..., Array], *arrays: Array) -> Array:
    """On a CPU, `function` reads stored arrays and stores its result.

    XLA would otherwise repeat it in each of its users or, around a transpose, compute its
    neighbours an element at a time. Fusion ignores a barrier, but cannot enter a conditional.
    """

    def row_by_row(*arrays: Array) -> Array:
        # Left to choose the result's layout, XLA moves a transpose back out of the branch.
        result = function(*arrays)
        return with_layout_constraint(result, Layout(tuple(range(result.ndim))))

    def in_a_branch(*arrays: Array) -> Array:
        result = jax.eval_shape(function, *arrays)
        always = lax.optimization_barrier(np.True_)
        return lax.cond(always, row_by_row, lambda *_: jnp.zeros_like(result), *arrays)

    return lax.platform_dependent(*arrays, cpu=in_a_branch, default=function)


def _transposed(a: Array) -> Array:
    """A real copy on a CPU, whose fast products need their left operand row by row."""
    return unfused(jnp.matrix_transpose, a)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], dtype: DTypeLike
) -> Float[Array, "*batch m n"]:
    """A product whose operands are rounded to `dtype`, forwards and backwards."""
    return _matmul_forward(a, b, dtype)[0]


def _matmul_forward(a: Array, b: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(dtype), b.astype(dtype)
    return product(a, b), (a, b)


def _matmul_backward(dtype: DTypeLike, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    a, b = saved
    g = g.astype(dtype)
    # A CPU's bf16 instructions need the right operand row by row too.
    of_b = b.mT if b.dtype == jnp.float32 else _transposed(b)
    # XLA would swap the operands to absorb a later transpose, which undoes the copies.
    held = lax.optimization_barrier
    return held(product(g, of_b)), held(product(_transposed(a), g))


matmul.defvjp(_matmul_forward, _matmul_backward)


def project(
    x: Float[Array, "*batch k"], kernel: Float[Array, "k n"], dtype: DTypeLike
) -> Float[Array, "*batch n"]:
    return matmul(x.reshape(-1, x.shape[-1]), kernel, dtype).reshape(*x.shape[:-1], -1)


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    # `jax.nn.gelu` goes through erfc, which takes a CPU over twice as long.
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def argmax(x: Float[Array, "*batch n"]) -> Int[Array, "*batch"]:
    """`x.argmax(-1)` as two plain reductions, which a CPU vectorises."""
    size = x.shape[-1]
    countdown = jnp.arange(size - 1, -1, -1, dtype=jnp.float32)
    first = jnp.where(x == x.max(-1, keepdims=True), countdown, 0).max(-1)
    return size - 1 - first.astype(jnp.int32)


@jax.custom_vjp
def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    return _cross_entropy_forward(logits, labels)[0]


def _cross_entropy_forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)
    return (log_total - chosen)[..., 0], (logits, labels, log_total)


def _cross_entropy_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, None]:
    logits, labels, log_total = saved
    wanted = jax.nn.one_hot(labels, logits.shape[-1])
    return g[..., None] * (jnp.exp(logits - log_total) - wanted), None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
