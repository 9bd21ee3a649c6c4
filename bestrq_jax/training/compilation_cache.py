"""Mending JAX's cache of compiled programs after a kill or a full disk."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from bestrq_jax.training.cluster import is_leader

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


@contextmanager
def mending_cache() -> Iterator[None]:
    """JAX writes entries in place, and never replaces one that was cut short.

    It warns and compiles again, in every later run. The warning comes just before that compilation
    and names only the function, so removing the function's entries then lets a whole one be stored.
    """
    show = warnings.showwarning

    def mend(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (unreadable := _UNREADABLE.match(str(message))):
            show(message, *details, **more)
        # The others only read, and may have caught the leader in the middle of writing.
        elif is_leader():
            folder = Path(jax.config.values["jax_compilation_cache_dir"])
            for entry in folder.glob(f"{unreadable[1]}-*"):
                entry.unlink(missing_ok=True)

    with warnings.catch_warnings():
        warnings.showwarning = mend
        yield
