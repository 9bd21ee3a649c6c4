"""Work on many files at once."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    workers: int,
    *,
    processes: bool = False,
) -> Iterator[_Result]:
    """Few items are queued at a time, so that memory is bounded and Ctrl-C is prompt."""
    pool = _process_pool(workers) if processes else ThreadPoolExecutor(workers)
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()


def _process_pool(workers: int) -> Executor:
    # The standard pool either forks, which JAX's threads forbid, or runs the user's script again.
    import loky

    return loky.ProcessPoolExecutor(workers, initializer=_serve, initargs=[os.getpid()])


def _serve(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends when it does, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
