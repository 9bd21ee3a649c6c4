"""A trace of a few updates, for XProf or Perfetto."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import jax

from bestrq_jax.console import Advance, say

_SKIPPED, _TRACED = 10, 5


@contextmanager
def tracing(folder: Path, advance: Advance, updates: int) -> Iterator[Advance]:
    """`advance` is called once for each of the `updates`. The first ones mostly compile."""
    first, done = min(_SKIPPED, updates // 2), count(1)
    with ExitStack() as trace:

        def start() -> None:
            trace.callback(say, f"The trace is in {folder}.")
            options = jax.profiler.ProfileOptions()
            # Python's calls would slow the run down, and crowd the operations out of the file.
            options.python_tracer_level = 0
            trace.enter_context(jax.profiler.trace(folder, profiler_options=options))

        def counted(amount: float = 1, note: str = "") -> None:
            advance(amount, note)
            if (number := next(done)) == first:
                start()
            elif number == first + _TRACED:
                trace.close()

        if not first:
            start()
        yield counted
