"""Which process of how many this is: from flags, `mpirun` or `srun`. Imports no JAX."""

import ctypes
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from bestrq_jax.errors import UserError

# Below the ports that Linux hands to outgoing connections.
_PORTS = range(20000, 32000)


class Flags(NamedTuple):
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    processes_per_node: int | None = None


class Membership(NamedTuple):
    coordinator: str
    processes: int
    process: int
    local_processes: int = 1
    """The processes on this node, which share out its GPUs."""
    local_process: int = 0

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.coordinator.rpartition(":")
        return host.strip("[]"), int(port)


def find_membership(flags: Flags, environ: Mapping[str, str]) -> Membership | None:
    """None for a process that is alone. A rank and a count among the flags overrule a launcher."""
    if flags.num_processes is not None and flags.process_id is not None:
        found = _from_flags(flags.num_processes, flags.process_id, flags.processes_per_node)
    # Inside a Slurm job, mpirun's processes also inherit the step that started its daemons.
    elif "OMPI_COMM_WORLD_SIZE" in environ:
        found = _agreeing(_from_open_mpi(environ), flags, "mpirun")
    # `sbatch` and `salloc` set SLURM_NTASKS and SLURM_PROCID too, but only `srun` sets this.
    elif "SLURM_STEP_NUM_TASKS" in environ:
        found = _agreeing(_from_slurm(environ), flags, "srun")
    elif flags in (Flags(), Flags(num_processes=1)):
        return None
    else:
        missing = [f"--{name}" for name in Flags._fields[:3] if getattr(flags, name) is None]
        raise UserError(f"several processes also need {' and '.join(missing)}.")
    if found.processes == 1:
        return None
    coordinator = found.coordinator if flags.coordinator is None else flags.coordinator
    parts = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]+)", coordinator)
    if not (parts and 0 < int(parts[1]) < 2**16):
        given = f', not "{coordinator}"' if coordinator else ""
        raise UserError(
            f"{found.processes} processes need --coordinator HOST:PORT, an address of process 0's"
            f" host{given}."
        )
    return found._replace(coordinator=coordinator)


def own_gpus(membership: Membership, visible: int, environ: Mapping[str, str]) -> list[int] | None:
    """This process's share of the GPUs that it sees; None for all of them."""
    sharing = membership.local_processes
    if sharing == 1 or visible == 0 or environ.get("JAX_PLATFORMS") == "cpu":
        return None
    on_node = int(environ.get("SLURM_GPUS_ON_NODE", visible))
    # A wrapper script, or Slurm's --gpus-per-task, has shared them out already.
    wrapped = visible == 1 and "CUDA_VISIBLE_DEVICES" in environ
    if visible * sharing == on_node or (wrapped and "SLURM_GPUS_ON_NODE" not in environ):
        return None
    if visible % sharing or visible < on_node:
        raise UserError(
            f"{sharing} processes on this node cannot share its GPUs equally: this one sees"
            f" {visible} of {on_node}. Start one process a node, or one a GPU."
        )
    each = visible // sharing
    return list(range(membership.local_process * each, (membership.local_process + 1) * each))


def count_gpus() -> int:
    """As CUDA sees them. JAX cannot be asked, since it takes the memory of all that it lists."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _from_flags(processes: int, process: int, per_node: int | None) -> Membership:
    if processes < 1:
        raise UserError(f"--num_processes must be 1 or more, not {processes}.")
    if not 0 <= process < processes:
        raise UserError(f"--process_id must be from 0 to {processes - 1}, not {process}.")
    per_node = 1 if per_node is None else per_node
    if per_node < 1 or processes % per_node:
        raise UserError(f"--processes_per_node must divide {processes}; {per_node} does not.")
    return Membership("", processes, process, per_node, process % per_node)


def _from_open_mpi(environ: Mapping[str, str]) -> Membership:
    processes, process, local_processes, local_process = (
        _number(environ, f"OMPI_COMM_WORLD_{name}")
        for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    )
    # Open MPI does not say where rank 0 runs, unless that is here.
    port = _port(environ.get("PMIX_NAMESPACE", ""))
    coordinator = f"127.0.0.1:{port}" if local_processes == processes else ""
    return Membership(coordinator, processes, process, local_processes, local_process)


def _from_slurm(environ: Mapping[str, str]) -> Membership:
    processes, process, local_process, node = (
        _number(environ, f"SLURM_{name}")
        for name in ("STEP_NUM_TASKS", "PROCID", "LOCALID", "NODEID")
    )
    # "8(x3),4" stands for 8, 8, 8, 4.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _text(environ, "SLURM_STEP_TASKS_PER_NODE"))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if sum(tasks) != processes or node >= len(tasks) or process >= processes:
        raise UserError("this step's SLURM_ variables contradict each other. Start it with srun.")
    # The first of "gpu[03-05,09],other" is gpu03.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", _text(environ, "SLURM_STEP_NODELIST")).split(",")[0]
    host = first if len(tasks) > 1 else "127.0.0.1"
    port = _port(f"{_text(environ, 'SLURM_JOB_ID')}.{_text(environ, 'SLURM_STEP_ID')}")
    return Membership(f"{host}:{port}", processes, process, tasks[node], local_process)


def _agreeing(found: Membership, flags: Flags, launcher: str) -> Membership:
    facts = (found.processes, found.process, found.local_processes)
    for name, given, fact in zip(Flags._fields[1:], flags[1:], facts, strict=True):
        if given not in (None, fact):
            raise UserError(f"--{name} is {given}, but {launcher} says {fact}. Drop the flag.")
    return found


def _port(job: str) -> int:
    """The same in all processes of a job, and unlikely to be another job's."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _text(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise UserError(
            f"the launcher's environment lacks {name}. Pass --coordinator, --num_processes and"
            " --process_id instead."
        )
    return environ[name]


def _number(environ: Mapping[str, str], name: str) -> int:
    if not (text := _text(environ, name)).isdecimal():
        raise UserError(f'{name} must be a whole number, not "{text}".')
    return int(text)
