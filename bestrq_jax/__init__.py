"""Pretrain a speech encoder with BEST-RQ, and put it to work."""

from typing import TYPE_CHECKING, Any

from bestrq_jax.errors import UserError

if TYPE_CHECKING:
    from bestrq_jax.inference.loading import load

__all__ = ["UserError", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and the commands that only handle data import no JAX.
    if name == "load":
        from bestrq_jax.inference.loading import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
