"""What commands set for their whole process."""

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
