"""The rule for audio that is too long to attend over at once."""

from typing import NamedTuple

from bestrq_jax.errors import UserError

WINDOW_SECONDS = 60.0
LONGEST_WINDOW_SECONDS = 600
_MARGINS_A_WINDOW = 12


class Window(NamedTuple):
    start: int
    stop: int
    """In samples of the recording."""
    kept: slice
    """In frames of the window."""


def check_window(seconds: float, most: float = LONGEST_WINDOW_SECONDS) -> None:
    if not 1 <= seconds <= most:
        raise UserError(f"window_seconds is {seconds}. Give 1 to {most:g}.")


def split_windows(samples: int, *, stride: int, frames: int, unit: int = 1) -> list[Window]:
    """Overlapping windows of `frames` frames, whose kept parts are the recording's frames in turn.

    A kept frame is at least a twelfth of a window from any cut. Windows start at multiples of
    `unit` frames, so that chunks fall where they would in the whole.
    """
    margin = frames // _MARGINS_A_WINDOW
    step = (frames - 2 * margin) // unit * unit
    if step < 1:
        raise UserError(
            f"chunk_size is {unit}, but long audio is encoded in windows that have room for"
            f" {frames - 2 * margin} frames. Lower it, or raise window_seconds."
        )
    # The last window ends with the recording, so that it has as much context as the others.
    last = max(0, -((frames * stride - samples) // (unit * stride)) * unit)
    starts = [*range(0, last, step), last]
    edges = [0, *(start + step + margin for start in starts[:-1]), samples // stride + 1]
    return [
        Window(
            start * stride,
            min((start + frames) * stride, samples),
            slice(first - start, end - start),
        )
        for start, first, end in zip(starts, edges[:-1], edges[1:], strict=True)
    ]
