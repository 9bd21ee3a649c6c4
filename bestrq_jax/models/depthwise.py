"""The Conformer's depthwise convolution, as shifted products, which XLA runs faster."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bestrq_jax.models.primitives import unfused


@jax.custom_vjp
def depthwise_conv(
    x: Float[Array, "batch time+taps-1 channels"],
    kernel: Float[Array, "taps channels"],
    reach: Int[Array, "batch time"],
) -> Float[Array, "batch time channels"]:
    """A centred convolution of padded `x`, in which a frame reads `reach` later frames at most."""
    return unfused(_shifted_products, x, kernel, reach)


def _shifted_products(x: Array, kernel: Array, reach: Array) -> Array:
    time = reach.shape[1]
    terms = (
        _within_reach(x[:, tap : tap + time] * weights, tap - len(kernel) // 2, reach)
        for tap, weights in enumerate(jnp.unstack(kernel))
    )
    return sum(terms, start=jnp.zeros(()))


def _within_reach(x: Array, ahead: int, reach: Array) -> Array:
    return x if ahead <= 0 else jnp.where(ahead <= reach[..., None], x, 0)


def _depthwise_forward(x: Array, kernel: Array, reach: Array) -> tuple[Array, tuple[Array, ...]]:
    return depthwise_conv(x, kernel, reach), (x, kernel, reach)


def _depthwise_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, Array, None]:
    x, kernel, reach = saved
    dkernel = lax.platform_dependent(
        x, g, reach, cpu=kernel_gradient_by_frame, default=kernel_gradient_by_tap
    )
    return unfused(_input_gradient, g, kernel, reach), dkernel, None


def _input_gradient(g: Array, kernel: Array, reach: Array) -> Array:
    edge = len(kernel) - 1
    wide_g = jnp.pad(g, ((0, 0), (edge, edge), (0, 0)))
    wide_reach = jnp.pad(reach, ((0, 0), (edge, edge)))
    dx = jnp.zeros(())
    for tap, weights in enumerate(jnp.unstack(kernel)):
        span = slice(edge - tap, 2 * edge - tap + g.shape[1])
        dx += _within_reach(wide_g[:, span] * weights, tap - edge // 2, wide_reach[:, span])
    return dx


def kernel_gradient_by_tap(x: Array, g: Array, reach: Array) -> Float[Array, "taps channels"]:
    time = g.shape[1]
    taps = x.shape[1] - time + 1
    terms = (_within_reach(x[:, k : k + time] * g, k - taps // 2, reach) for k in range(taps))
    return jnp.stack([term.sum((0, 1)) for term in terms])


def kernel_gradient_by_frame(x: Array, g: Array, reach: Array) -> Float[Array, "taps channels"]:
    """The same in one pass, with a running sum that stays in a CPU's cache."""
    batch, time, channels = g.shape
    taps = x.shape[1] - time + 1
    ahead = jnp.arange(taps)[:, None] - taps // 2

    def add_frame(index: Array, total: Array) -> Array:
        row, frame = lax.div(index, time), lax.rem(index, time)
        window = lax.dynamic_slice(x, (row, frame, 0), (1, taps, channels))[0]
        return total + jnp.where(ahead <= reach[row, frame], window * g[row, frame], 0)

    return lax.fori_loop(0, batch * time, add_frame, jnp.zeros((taps, channels)))


depthwise_conv.defvjp(_depthwise_forward, _depthwise_backward)
