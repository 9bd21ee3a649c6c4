"""Several processes: joining them, waiting for the one that writes, and ending together.

All of it goes through the coordination service of `jax.distributed`. JAX is imported late, so that
a signal during its import already finds `end` in place.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.training.membership import Membership, count_gpus, own_gpus
from bestrq_jax.training.signals import STOPPED

_HEARTBEAT_SECONDS = 15
_JOIN_AFTER_SIGNAL_SECONDS = 20
_LAST_WORD_SECONDS = 5
_A_YEAR_MS = 365 * 24 * 3600 * 1000
_END = "bestrq_jax/end"

_client: Any = None
"""The link to the coordinator; None in a process that is alone."""
_process = 0
_joined, _ending = threading.Event(), threading.Event()


def is_leader() -> bool:
    """Whether this is the process that scans, writes and reports."""
    return _process == 0


def meet(name: str) -> None:
    """Waits for all processes, however long they take. A dead one still ends the wait."""
    if _client:
        _client.wait_at_barrier(f"bestrq_jax/{name}", _A_YEAR_MS)


def from_leader(name: str, find: Callable[[], Any]) -> Any:
    """What `find` returns in the leader, however long that takes, after a trip through JSON."""
    if not is_leader():
        return json.loads(_client.blocking_key_value_get(f"bestrq_jax/{name}", _A_YEAR_MS))
    text = json.dumps(find())
    if _client:
        _client.key_value_set(f"bestrq_jax/{name}", text)
    return json.loads(text)


def run_as_member(membership: Membership, work: Callable[[], int]) -> NoReturn:
    """Joins the other processes, does `work`, and ends all with the status that it returns."""
    _join(membership)
    try:
        status = work()
        meet("done")
    except BaseException as error:
        status = 1
        # Once another process has ended the run, errors here are only its echo.
        if not _ending.is_set():
            plain = isinstance(error, UserError | OSError)
            with suppress(OSError):
                say(f"error: {error}" if plain else traceback.format_exc().rstrip())
    end(status)


def end(status: int) -> NoReturn:
    """Ends every process. Any thread may call it, and the first status counts."""
    # Leaving before the others have joined would keep them waiting for minutes.
    if _joined.wait(_JOIN_AFTER_SIGNAL_SECONDS):
        if status not in (0, STOPPED):
            threading.Timer(_LAST_WORD_SECONDS, os._exit, [status]).start()
        # It fails if another process was first, or if the coordinator is gone.
        with suppress(RuntimeError):
            _client.key_value_set(_END, f"{status} {_process}")
        threading.Event().wait()
    os._exit(status)


def _await_end() -> NoReturn:
    """A thread's work. It ends the process wherever the main thread is blocked."""
    import jax

    status = 1
    try:
        status, sender = map(int, _client.blocking_key_value_get(_END, _A_YEAR_MS).split())
        _ending.set()
        sys.stdout.flush()
        if status in (0, STOPPED):
            jax.distributed.shutdown()
        else:
            # No shutdown: it would wait for a process that may be dead.
            if sender != _process:
                say(f"error: process {sender} failed. Its output says why.")
            if is_leader():
                # The others hear of it from the coordinator, which lives in this process.
                time.sleep(1)
    except RuntimeError:
        if not _ending.is_set():
            say("error: lost the coordinator: process 0, or the link to it, has died.")
    finally:
        os._exit(status)


def _join(membership: Membership) -> None:
    global _client, _process
    _process = membership.process
    own_address = _own_address(membership)
    gpus = own_gpus(membership, count_gpus(), os.environ)
    if is_leader():
        say(f"Waiting for {membership.processes} processes at {membership.coordinator}.")
    import jax
    from jax._src import distributed

    # Otherwise JAX swallows SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        membership.coordinator,
        membership.processes,
        membership.process,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=membership.coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    _client = distributed.global_state.client
    _bind_gloo(own_address)
    threading.Thread(target=_await_end, daemon=True).start()
    _joined.set()


def _own_address(membership: Membership) -> str:
    """This host's address on the way to the coordinator, once the leader is sure of its port."""
    try:
        family, _, _, _, target = socket.getaddrinfo(*membership.address)[0]
        if is_leader():
            # gRPC would crash on a foreign address, and share a port with another run's.
            socket.create_server(target[:2], family=family).close()
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This picks a route and sends nothing.
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(
            f"cannot use {membership.coordinator} as the coordinator: {error.strerror}. Give"
            " --coordinator an address of process 0's host, and a free port."
        ) from None


def _bind_gloo(address: str) -> None:
    """Gloo links the CPUs, in a run on GPUs too, and JAX has no setting for where it listens.

    Left alone it takes the host name's address: on Debian a loopback one that other hosts cannot
    reach, elsewhere a public one even if the run stays on this host.
    """
    from jax._src import xla_bridge
    from jax.extend.backend import register_backend_factory
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives(_client, hostname=address)
    register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, gloo), fail_quietly=False)
