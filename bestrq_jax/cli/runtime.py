"""Settings for the whole process. Commands make them; importing the package never does."""

import atexit
import ctypes
import gc
import logging
import mmap
import os
import platform
import resource
from pathlib import Path

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HUGE_HEAP_BYTES = 4 * 2**30


def keep_freed_memory(*, training: bool = False) -> None:
    """Otherwise each step on a CPU maps its scratch anew, and page faults take a third of it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)
        # They speed a step up by a tenth, but a short command pays more to fill them than it gains.
        if training:
            _ask_for_huge_pages(libc)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Many systems give them only on request. Heap that is never used takes addresses alone."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_HEAP_BYTES)
    if heap := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(heap, size, mmap.MADV_HUGEPAGE)
        libc.free(heap)


def prepare_process(*, training: bool = False, deterministic: bool = False) -> None:
    """Call it before JAX is imported."""
    keep_freed_memory(training=training)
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
