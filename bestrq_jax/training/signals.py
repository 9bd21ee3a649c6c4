"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOPPED = os.EX_TEMPFAIL
"""The exit status, 75, of a run that stopped on a signal and can be resumed."""

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    """Until `defer` is called there is nothing to save, and a signal ends the process at once."""

    def __init__(self) -> None:
        self.made = False
        self._deferred = False

    def defer(self) -> None:
        self._deferred = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._deferred:
            os.write(2, b"Stopped before training began. Run the same command to go on.\n")
            os._exit(STOPPED)
        self.made = True
        message = b"Saving, then stopping.\n"
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            message = b"Saving, then stopping. Press Ctrl-C again to stop at once.\n"
        # Not through `sys.stderr`, which the interrupted code may be in the middle of using.
        os.write(2, message)


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request._handle) for number in handled}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
