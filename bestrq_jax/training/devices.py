"""The devices of all processes as one data-parallel axis, and what goes where on it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bestrq_jax.errors import UserError
from bestrq_jax.models.primitives import AXIS

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The rest is for fragmentation and, on a CPU, for everything that is not an array.
_USABLE_GPU, _USABLE_CPU = 0.9, 0.8


class Devices:
    def __init__(self) -> None:
        counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
        if len(set(counts)) > 1:
            raise UserError(f"each process needs the same number of devices; they have {counts}.")
        self.mesh = Mesh(np.array(sorted(jax.devices(), key=lambda d: d.process_index)), (AXIS,))
        self.count = self.mesh.size
        self.local = [i for i, d in enumerate(self.mesh.devices) if d in jax.local_devices()]
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = self.along(0)

    def along(self, axis: int | None) -> NamedSharding:
        if axis is None:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))

    def split_axis(self, shape: tuple[int, ...]) -> int | None:
        """The longest axis that the devices can share equally."""
        even = [axis for axis, size in enumerate(shape) if size % self.count == 0]
        return max(even, key=shape.__getitem__, default=None)

    def place(self, local: Any) -> Any:
        """Makes global arrays of this process's rows."""
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.by_row, x), local)

    def own_rows(self, arrays: Any) -> Any:
        """The opposite of `place`."""

        def join(array: jax.Array) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            return np.concatenate([shard.data for shard in shards])

        return jax.tree.map(join, arrays)

    def memory(self) -> int:
        """The bytes that every device can use. Not what is free now, so that it repeats."""
        if statistics := jax.local_devices()[0].memory_stats():
            usable = _USABLE_GPU * statistics["bytes_limit"]
        else:
            total = psutil.virtual_memory().total
            with contextlib.suppress(OSError, ValueError):
                total = min(total, int(_CGROUP_LIMIT.read_text()))
            usable = _USABLE_CPU * total / len(self.local)
        megabytes = multihost_utils.process_allgather(np.int32(usable / 2**20))
        return int(megabytes.min()) * 2**20

    def __str__(self) -> str:
        processes = jax.process_count()
        hosts = f" in {processes} processes" if processes > 1 else ""
        return f"{self.count} x {self.mesh.devices[0].device_kind}{hosts}"


def resolve_precision(precision: str) -> str:
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return "fp32"
    before_ampere = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return "fp16" if before_ampere else "bf16"


def with_shardings(shapes: Mapping[str, Any], shardings: Any) -> dict[str, Any]:
    """Abstract arrays of `shapes`, placed by a like tree of shardings or by a single one."""
    return jax.tree.map(
        lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
        dict(shapes),
        jax.tree.broadcast(shardings, dict(shapes)),
    )
