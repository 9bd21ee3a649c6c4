"""Settings for the whole process. Commands make them; importing the package never does."""

import atexit
import ctypes
import gc
import logging
import os
import platform
from pathlib import Path

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Otherwise each step on a CPU maps its scratch anew, and page faults take a third of it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)


def prepare_process(*, training: bool = False, deterministic: bool = False) -> None:
    """Call it before JAX is imported."""
    keep_freed_memory()
    # Full collections walk JAX's million objects: a second of a short command, half of it at exit.
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bestrq_jax")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if deterministic:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    # Orbax logs a traceback for each error that it also raises.
    from absl import logging as absl_logging

    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)
    if training:
        import jax

        # A queued call takes its scratch before the last has freed its own, and a CPU gains
        # nothing from the queue. No environment variable sets this.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
