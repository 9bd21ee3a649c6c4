"""Several processes: joining them, and waiting for the one that writes."""

from typing import NamedTuple

import jax
from orbax.checkpoint import multihost

_HEARTBEAT_SECONDS = 20
_A_YEAR_MS = 365 * 24 * 3600 * 1000


class Membership(NamedTuple):
    coordinator: str
    processes: int
    process: int


def join(membership: Membership) -> None:
    # Otherwise JAX swallows SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        membership.coordinator,
        membership.processes,
        membership.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=membership.coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def is_leader() -> bool:
    """Whether this is the process that scans, writes and reports."""
    return jax.process_index() == 0


def meet(name: str) -> None:
    """Waits for all processes, however long they take. A dead one still ends the wait."""
    multihost.get_barrier_sync_fn()(key=name, timeout_ms=_A_YEAR_MS)
