"""Settings of the allocator and of XLA, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

_FLAGS_OF_A_BLOCK = """
import ctypes, re, resource, sys
from bestrq_jax.cli.runtime import keep_freed_memory
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]), -1))
keep_freed_memory(training=True)
address = ctypes.addressof(block := ctypes.create_string_buffer(2**24)) + 2**23
pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
for start, end, flags in re.findall(pattern, open("/proc/self/smaps").read()):
    if int(start, 16) <= address < int(end, 16):
        print(flags)
"""


@pytest.mark.parametrize(("limit", "expected"), [(-1, True), (2**33, False)])
def test_training_asks_for_huge_pages_unless_addresses_are_rationed(limit, expected):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this system has no transparent huge pages")
    flags = subprocess.check_output([sys.executable, "-c", _FLAGS_OF_A_BLOCK, str(limit)]).split()
    assert b"wr" in flags and (b"hg" in flags) == expected


def test_transforms_that_run_at_once_all_end():
    code = (
        "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "import jax.numpy as jnp\n"
        "from bestrq_jax.models.primitives import jit\n"
        "peak = jit(lambda x: sum(abs(jnp.fft.rfft(x + n)).max() for n in range(4)))\n"
        "each = lambda _: float(peak(jnp.ones((800, 400))))\n"
        "print({round(found) for found in ThreadPoolExecutor(4).map(each, range(200))})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"{4000}\n"
