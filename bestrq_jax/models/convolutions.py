"""The encoder's two kinds of convolution, written as products, which XLA runs faster."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bestrq_jax.models.primitives import project


def halving_conv(
    x: Float[Array, "batch time freq cin"], kernel: Float[Array, "3 3 cin cout"], dtype: DTypeLike
) -> Float[Array, "batch time/2 freq/2 cout"]:
    """Stride 2 over even sizes, where only the first row and column need their reflection."""
    batch, time, freq, channels = x.shape
    outputs = kernel.shape[-1]
    if channels < outputs:
        x = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)), mode="reflect")
        taps = [x[:, i : i + time : 2, j : j + freq : 2] for i in range(3) for j in range(3)]
        return project(jnp.concatenate(taps, axis=-1), kernel.reshape(-1, outputs), dtype)

    # Patches of a wide input would be larger than the input. Instead each 2 x 2 cell is read once,
    # and gives its part of four outputs: its own, and the next in time, frequency and both.
    cells = x.reshape(batch, time // 2, 2, freq // 2, 2 * channels).swapaxes(2, 3)
    kernel = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(2, 2, 2, 2, channels, -1)
    kernel = kernel.transpose(1, 3, 4, 0, 2, 5).reshape(4 * channels, 4 * outputs)
    parts = project(cells.reshape(*cells.shape[:3], -1), kernel, dtype)
    both, later, higher, own = jnp.split(parts, 4, axis=-1)
    return own + _passed_on(higher, 2) + _passed_on(later + _passed_on(both, 2), 1)


def _passed_on(part: Array, axis: int) -> Array:
    # Index -1 reflects to index 1, so the first cell stands in for the one before it.
    first, rest = (lax.slice_in_dim(part, 0, stop, axis=axis) for stop in (1, -1))
    return jnp.concatenate([first, rest], axis)


@jax.custom_vjp
def depthwise_conv(
    x: Float[Array, "batch time+taps-1 channels"],
    kernel: Float[Array, "taps channels"],
    reach: Int[Array, "batch time"],
) -> Float[Array, "batch time channels"]:
    """A centred convolution of padded `x`, in which a frame reads `reach` later frames at most."""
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
    edge = len(kernel) - 1
    wide_g = jnp.pad(g, ((0, 0), (edge, edge), (0, 0)))
    wide_reach = jnp.pad(reach, ((0, 0), (edge, edge)))
    dx = jnp.zeros(())
    for tap, weights in enumerate(jnp.unstack(kernel)):
        span = slice(edge - tap, edge - tap + x.shape[1])
        dx += _within_reach(wide_g[:, span] * weights, tap - edge // 2, wide_reach[:, span])
    dkernel = lax.platform_dependent(
        x, g, reach, cpu=kernel_gradient_by_frame, default=kernel_gradient_by_tap
    )
    return dx, dkernel, None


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
