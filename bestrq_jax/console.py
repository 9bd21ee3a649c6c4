"""Messages and progress, all on standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

_PLAIN_LINE_SECONDS = 30


class Advance(Protocol):
    def __call__(self, amount: float = 1, note: str = "") -> None:
        """Moves a progress bar on, and shows `note` beside it."""


def say(message: str) -> None:
    # One write, so that lines from several threads or processes never interleave.
    # Ctrl-C also ends a `tee` that this goes to, which must not cost the run its last save.
    with suppress(BrokenPipeError):
        sys.stderr.write(message + "\n")
        sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


@contextmanager
def progress(label: str, total: float | None, done: float = 0) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere a plain line every half minute."""
    if not sys.stderr.isatty():
        yield _plain_lines(label, total, done)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        bars.TimeRemainingColumn(),
        console=Console(file=sys.stderr, soft_wrap=True),
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
        transient=True,
    ) as bar:
        task = bar.add_task(label, total=total, completed=int(done), note="")
        yield lambda amount=1, note="": bar.update(task, advance=amount, note=note)


def _plain_lines(label: str, total: float | None, done: float) -> Advance:
    first, began = done, time.monotonic()
    printed = began

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if now - printed < _PLAIN_LINE_SECONDS or done == first:
            return
        printed = now
        parts = [f"{label}: {done:,.0f}", note]
        if total:
            parts[0] += f"/{total:,.0f}"
            minutes = (now - began) * (total - done) / (done - first) / 60
            parts.append(f"{minutes:,.0f} min left")
        say(", ".join(filter(None, parts)))

    return advance
