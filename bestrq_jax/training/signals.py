"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop. Imports no JAX."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOPPED = os.EX_TEMPFAIL
"""The exit status, 75, of a run that stopped on a signal and can be resumed."""

_INTERRUPTED = 128 + signal.SIGINT
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SHOW_CURSOR = "\x1b[?25h"


class StopRequest:
    """Until `defer` is called there is nothing to save, and a signal calls `leave`."""

    def __init__(self, leave: Callable[[int], object] = os._exit) -> None:
        self.made = False
        self._leave = leave
        self._deferred = False

    def defer(self) -> None:
        self._deferred = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.made = True

    def _answer(self, pipe: int) -> None:
        """In a thread: Python runs no handler while JAX compiles, or waits for other processes."""
        interrupts = 0
        while received := os.read(pipe, 1):
            if received[0] not in _SIGNALS:
                continue
            interrupts += received[0] == signal.SIGINT
            if interrupts > 1:
                # The progress bar has hidden it.
                _tell(_SHOW_CURSOR * os.isatty(2))
                os._exit(_INTERRUPTED)
            if self._deferred:
                again = " Press Ctrl-C again to stop at once." * interrupts
                _tell(f"Saving, then stopping.{again}\n")
            else:
                _tell("Stopped before training began. Run the same command to go on.\n")
                threading.Thread(target=self._leave, args=[STOPPED], daemon=True).start()
        os.close(pipe)


@contextmanager
def stop_on_signals(leave: Callable[[int], object] = os._exit) -> Iterator[StopRequest]:
    request = StopRequest(leave)
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    threading.Thread(target=request._answer, args=[reading], daemon=True).start()
    earlier = signal.set_wakeup_fd(writing)
    before = {number: signal.signal(number, request._note) for number in _SIGNALS}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier)
        os.close(writing)


def _tell(message: str) -> None:
    # Ctrl-C also ends a `tee` that standard error goes to.
    with suppress(OSError):
        os.write(2, message.encode())
