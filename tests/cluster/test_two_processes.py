import shutil
from types import SimpleNamespace

import pytest

from bestrq_jax.inference.evaluation import evaluate
from tests.cluster.hosts import (
    assert_follows,
    meddled,
    member,
    needs,
    quick,
    saved_steps,
    wait_until,
)
from tests.support import bestrq, logged

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory, job, start_pair):
    workdir = tmp_path_factory.mktemp("pair")
    processes = start_pair(job.words(workdir), ("none", "slow"))
    return SimpleNamespace(workdir=workdir, processes=[each.ends_with(0) for each in processes])


def cut_back(workdir, copy, step):
    """A copy of a run, as a kill would leave it with `step` as its newest checkpoint."""
    shutil.copytree(workdir, copy)
    for later in saved_steps(copy):
        if later > step:
            shutil.rmtree(copy / "checkpoints" / str(later))
    assert saved_steps(copy)[-1] == step
    return copy


def test_two_processes_give_the_losses_of_one(pair, alone):
    assert_follows(pair.workdir, alone, saved_steps(alone)[-1])


def test_validation_counts_seven_uneven_utterances_once(pair, alone):
    assert logged(pair.workdir, "valid", "utterances") == [7, 7, 7]
    for ours, theirs in zip(logged(pair.workdir, "valid"), logged(alone, "valid"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_shards_are_disjoint_and_hold_each_utterance_once_an_epoch(pair):
    first, second = (process.reported("row") for process in pair.processes)
    assert sorted(first + second) == [[epoch, row] for epoch in (0, 1) for row in range(100)]
    shards = [{row for when, row in second if when == epoch} for epoch in (0, 1)]
    assert 30 < len(shards[0]) < 70
    assert shards[0] != shards[1]


def test_both_save_the_same_steps_when_only_the_slow_clock_says_so(pair, alone):
    first, second = (process.reported("save") for process in pair.processes)
    assert first == second == [17, 20, 34, 40, saved_steps(alone)[-1]]


def test_a_run_on_loopback_listens_nowhere_else(pair):
    assert [set(process.reported("listens")) for process in pair.processes] == [{"127.0.0.1"}] * 2


def test_only_the_leader_reports(pair):
    assert "Finished at step" in pair.processes[0].messages
    assert pair.processes[1].messages == ""


def test_a_run_of_two_processes_resumes_on_one(tmp_path, job, pair, alone):
    workdir = job.train(cut_back(pair.workdir, tmp_path / "run", 40))
    assert_follows(workdir, alone, saved_steps(alone)[-1])


def test_it_resumes_on_four_devices_and_from_those_on_one(tmp_path, job, pair, alone):
    workdir = cut_back(pair.workdir, tmp_path / "run", 40)
    result = bestrq(*job.words(workdir, {"train.steps": 44}), env=quick(JAX_NUM_CPU_DEVICES="4"))
    assert "4 x cpu" in result.stderr
    assert "resuming after step 40" in result.stderr
    # The loaded weights give the very loss that four devices measured with them.
    loss = evaluate(workdir, job.folder / "valid", step=44)["loss"]
    assert loss == pytest.approx(logged(workdir, "valid", "loss")[-1], abs=1e-5)
    assert_follows(job.train(workdir), alone, saved_steps(alone)[-1])


def test_a_signal_to_one_saves_a_sharded_run_that_one_process_resumes(
    tmp_path, job, start_pair, alone
):
    processes = start_pair(job.words(tmp_path, {"train.shard": True}), ("none", "SIGTERM"))
    assert [process.ends_with(75).reported("save") for process in processes] == [[4], [4]]
    assert_follows(job.train(tmp_path, {"train.steps": 10}), alone, 10)


@needs("ip", "nsenter", root=True)
def test_two_network_namespaces_give_the_losses_of_one_process(tmp_path, job, start, alone):
    # Namespaces without names, which vanish with the processes that hold them.
    hosts = [start(["unshare", "--net", "sh", "-c", "echo made; exec sleep 900"]) for _ in "ab"]
    wait_until(lambda: all(host.output for host in hosts), *hosts)
    enter = [["nsenter", f"--target={host.pid}", "--net"] for host in hosts]
    link = f"ip link add wire type veth peer name wire netns {hosts[1].pid}"
    start([*enter[0], *link.split()]).ends_with(0)
    addresses = ["192.0.2.1", "192.0.2.2"]
    for inside, address in zip(enter, addresses, strict=True):
        for setting in (f"address add {address}/30 dev wire", "link set wire up", "link set lo up"):
            start([*inside, "ip", *setting.split()]).ends_with(0)

    words, coordinator = job.words(tmp_path), f"{addresses[0]}:29500"
    processes = [
        start([*inside, *meddled("none", *words, *member(rank, coordinator))], env=quick())
        for rank, inside in enumerate(enter)
    ]
    for process, address in zip(processes, addresses, strict=True):
        assert set(process.ends_with(0).reported("listens")) == {address}
    assert_follows(tmp_path, alone, saved_steps(alone)[-1])
