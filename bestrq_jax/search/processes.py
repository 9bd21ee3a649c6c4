"""Work in a process of its own, so that a crash or a lack of memory ends nothing else."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bestrq_jax.errors import UserError
from bestrq_jax.training.config import Request
from bestrq_jax.training.signals import STOPPED, StopRequest, stop_on_signals

_POLL_SECONDS = 0.2
_STOPS = (STOPPED, -signal.SIGTERM, -signal.SIGINT, -signal.SIGUSR1)

Work = Callable[[Callable[[], None], StopRequest], Any]
"""Takes a function that raises if the work is to be given up, and the process's request to stop."""


class Ending(NamedTuple):
    kind: Literal["done", "pruned", "stopped", "error", "crash"]
    result: Any = None
    """What the work returned, or what went wrong."""


class _Pruned(BaseException):
    pass


class Stopped(BaseException):
    """A signal asked the search to stop, and any trial under way is saved."""


def in_process(
    work: Work, log: Path | None, stop: StopRequest, prunes: Callable[[], bool] = bool
) -> Ending:
    """Raises `Stopped` in place of returning that ending."""
    # The server imports JAX once for all trials, and never starts a device.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bestrq_jax.training.trainer", "bestrq_jax.search.worker"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, log, theirs))
    with ours:
        with theirs:
            process.start()
        try:
            ending = _listen(ours, process, stop, prunes)
        except BaseException:
            process.kill()
            raise
        finally:
            process.join()
    if ending is None:
        # A scheduler kills a job's processes one by one, and that is no fault of the trial.
        time.sleep(1)
        code = process.exitcode or 0
        ending = Ending("stopped") if stop.made or code in _STOPS else Ending("crash", _death(code))
    if ending.kind == "stopped":
        raise Stopped
    return ending


def training(
    request: Request,
    folder: Path,
    prepare: Callable[..., None],
    review: Callable[[], None],
    stop: StopRequest,
) -> None:
    """The `Work` of a trial, once its first three arguments are given."""
    prepare(training=True, deterministic=request.config.train.deterministic)
    from bestrq_jax.training.trainer import train

    if not train(request, folder, command="bestrq search", stop=stop, review=review):
        raise Stopped


def _listen(
    pipe: Connection, process: Any, stop: StopRequest, prunes: Callable[[], bool]
) -> Ending | None:
    told = False
    with suppress(EOFError, ConnectionError):
        while True:
            if stop.made and not told:
                process.terminate()
                told = True
            if pipe.poll(_POLL_SECONDS):
                if ending := pipe.recv():
                    return ending
                pipe.send(prunes())
    return None


def _serve(work: Work, log: Path | None, pipe: Connection) -> None:
    def review() -> None:
        pipe.send(None)
        if pipe.recv():
            raise _Pruned

    threading.Thread(target=_end_with_parent, daemon=True).start()
    if log:
        with log.open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
    try:
        with stop_on_signals() as stop:
            ending = Ending("done", work(review, stop))
    except _Pruned:
        ending = Ending("pruned")
    except Stopped:
        ending = Ending("stopped")
    except Exception as error:
        expected = isinstance(error, UserError | OSError)
        if log or not expected:
            with suppress(OSError):
                traceback.print_exc()
        ending = Ending("error", str(error) if expected else f"{type(error).__name__}: {error}")
    pipe.send(ending)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _death(code: int) -> str:
    if code >= 0:
        return f"its process ended with status {code}."
    hint = ", as when memory runs out" * (code == -signal.SIGKILL)
    return f"its process was ended by signal {-code} ({signal.strsignal(-code)}){hint}."
