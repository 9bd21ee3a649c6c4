import socket

import pytest

from bestrq_jax.errors import UserError
from bestrq_jax.training.membership import Flags, Membership, find_membership, own_gpus
from tests.cluster.hosts import member
from tests.support import bestrq, train_words

SBATCH = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "32", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def srun(rank, per_node=8, **more):
    """A task's environment in a step on four nodes of eight GPUs."""
    return SBATCH | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "gpu[03-05,09]",
        "SLURM_STEP_NUM_TASKS": str(4 * per_node),
        "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x4)",
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(rank // per_node),
        "SLURM_LOCALID": str(rank % per_node),
        "SLURM_GPUS_ON_NODE": "8",
        **more,
    }


def mpirun(rank, size, per_node):
    values = {"SIZE": size, "RANK": rank, "LOCAL_SIZE": per_node, "LOCAL_RANK": rank % per_node}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("flags", "environ"),
    [
        (Flags(), {}),
        (Flags(), SBATCH),
        (Flags(), mpirun(0, 1, 1)),
        (Flags(), {"JAX_COORDINATOR_ADDRESS": "a:1", "WORLD_SIZE": "2", "RANK": "1"}),
        (Flags(num_processes=1), {}),
        (Flags(num_processes=1, process_id=0), srun(3)),
    ],
)
def test_a_process_is_alone_unless_told_otherwise(flags, environ):
    assert find_membership(flags, environ) is None


def test_the_tasks_of_a_step_agree_on_a_coordinator_that_other_jobs_do_not_share():
    found = [find_membership(Flags(), srun(rank)) for rank in range(32)]
    assert [each[1:3] for each in found] == [(32, rank) for rank in range(32)]
    assert len({each.coordinator for each in found}) == 1
    assert find_membership(Flags(), srun(0, SLURM_JOB_ID="42")).address != found[0].address


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,09]", "gpu03"), ("a,b[1-3]", "a"), ("r[2,4]-n[07-08].ib,x", "r2-n07.ib")],
)
def test_the_coordinator_is_the_first_node(nodes, first):
    assert find_membership(Flags(), srun(9, SLURM_STEP_NODELIST=nodes)).address[0] == first


def test_nodes_may_hold_different_numbers_of_tasks():
    uneven = {"SLURM_STEP_NUM_TASKS": "28", "SLURM_STEP_TASKS_PER_NODE": "8(x3),4"}
    assert find_membership(Flags(), srun(25, **uneven))[3:] == (4, 1)


def test_flags_overrule_mpirun_which_overrules_the_step_that_started_it():
    environ = srun(1, per_node=1) | mpirun(13, 32, 8)
    assert find_membership(Flags("a:1"), environ) == Membership("a:1", 32, 13, 8, 5)
    assert find_membership(Flags("[::1]:2", 4, 3, 2), environ) == Membership("[::1]:2", 4, 3, 2, 1)


@pytest.mark.parametrize(
    ("flags", "environ", "message"),
    [
        (Flags("a:1"), {}, "need --num_processes and --process_id"),
        (Flags("a:1", 2), SBATCH, "need --process_id"),
        (Flags(None, 2, 0), {}, "need --coordinator"),
        (Flags("a", 2, 0), {}, 'HOST:PORT.*not "a"'),
        (Flags(":1", 2, 0), {}, "HOST:PORT"),
        (Flags("a:70000", 2, 0), {}, "HOST:PORT"),
        (Flags("a:1", 2, 2), {}, "from 0 to 1, not 2"),
        (Flags("a:1", 0, 0), {}, "1 or more"),
        (Flags("a:1", 4, 0, 3), {}, "must divide 4"),
        (Flags(num_processes=2), srun(0), "--num_processes is 2, but srun says 32"),
        (Flags(), mpirun(0, 16, 8), "need --coordinator"),
        (Flags(), {"OMPI_COMM_WORLD_SIZE": "2"}, "lacks OMPI_COMM_WORLD_RANK"),
        (Flags(), srun(0, SLURM_PROCID="x"), "SLURM_PROCID must be a whole number"),
        (Flags(), srun(0, SLURM_STEP_NUM_TASKS="5"), "contradict"),
    ],
)
def test_incomplete_or_contradictory_settings_are_refused(flags, environ, message):
    with pytest.raises(UserError, match=message):
        find_membership(flags, environ)


@pytest.mark.parametrize("per_node", [1, 2, 8])
@pytest.mark.parametrize("launcher", ["srun", "srun --gpus-per-task", "mpirun", "flags"])
def test_each_gpu_of_a_node_is_used_exactly_once(launcher, per_node):
    used = []
    for rank in range(per_node, 2 * per_node):
        flags, environ, seen = Flags("a:1"), srun(rank, per_node), list(range(8))
        if launcher == "srun --gpus-per-task":
            seen = seen[rank % per_node :: per_node]
        elif launcher == "mpirun":
            environ = mpirun(rank, 4 * per_node, per_node)
        elif launcher == "flags":
            flags, environ = Flags("a:1", 4 * per_node, rank, per_node), {}
        own = own_gpus(find_membership(flags, environ), len(seen), environ)
        used += seen if own is None else [seen[index] for index in own]
    assert sorted(used) == list(range(8))


def test_a_gpu_that_a_wrapper_chose_is_kept():
    assert own_gpus(Membership("a:1", 8, 5, 8, 5), 1, {"CUDA_VISIBLE_DEVICES": "5"}) is None


@pytest.mark.parametrize(
    ("processes", "visible", "environ"),
    [(3, 8, {}), (2, 1, {}), (4, 4, {"SLURM_GPUS_ON_NODE": "8"})],
)
def test_gpus_are_never_left_idle_or_shared(processes, visible, environ):
    with pytest.raises(UserError, match="cannot share its GPUs equally"):
        own_gpus(Membership("a:1", processes, 0, processes, 0), visible, environ)


def test_several_processes_never_run_the_demo():
    assert "never run the demo" in bestrq("train", *member(0, "127.0.0.1:1"), status=1).stderr


def test_a_coordinator_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        coordinator = f"127.0.0.1:{taken.getsockname()[1]}"
        result = bestrq(*train_words(tmp_path, tmp_path), *member(0, coordinator), status=1)
    assert result.stderr.startswith(f"error: cannot use {coordinator} as the coordinator")
