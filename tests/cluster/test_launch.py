import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import time

import psutil
import pytest

from tests.cluster.hosts import (
    ENDLESS,
    assert_follows,
    free_coordinator,
    last_logged_step,
    needs,
    quick,
    saved_steps,
    wait_until,
)
from tests.support import REPOSITORY

LAUNCH = REPOSITORY / "launch"
LOCAL = [sys.executable, LAUNCH / "local.py"]


def test_the_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=f"{sysconfig.get_path('scripts')}:{os.defpath}")
    if not shellcheck:
        pytest.skip("needs shellcheck, which the dev extra installs")
    scripts = [*LAUNCH.glob("*.sh"), *REPOSITORY.glob("tests/cluster/*.sh")]
    assert len(scripts) == 3
    subprocess.run([shellcheck, *scripts], check=True)


def waiting_for_a_second_node(start, words):
    """A launcher with two of four processes, which wait until something ends them."""
    nodes = ["--nnodes=2", "--node-rank=0", f"--coordinator={free_coordinator()}"]
    launcher = start([*LOCAL, "--nproc-per-node=2", *nodes, "--", *words[1:]])
    wait_until(lambda: "[0] Waiting for 4 processes" in launcher.messages, launcher)
    return launcher, psutil.Process(launcher.pid).children()


def test_the_launcher_ends_all_when_one_dies(tmp_path, job, start):
    launcher, children = waiting_for_a_second_node(start, job.words(tmp_path))
    [second] = [child for child in children if "--process_id=1" in child.cmdline()]
    second.kill()
    assert "process 1 was killed by signal 9" in launcher.ends_with(137).messages
    assert not any(child.is_running() for child in children)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_a_killed_launcher_leaves_no_process(tmp_path, job, start):
    launcher, children = waiting_for_a_second_node(start, job.words(tmp_path))
    launcher.kill()
    assert psutil.wait_procs(children, timeout=60)[1] == []


def test_several_nodes_need_a_rank_and_a_coordinator(start):
    assert (
        "need --node-rank and --coordinator" in start([*LOCAL, "--nnodes=2"]).ends_with(2).messages
    )


@pytest.mark.slow
def test_ctrl_c_on_one_node_saves_and_stops_both(tmp_path, job, start, alone):
    workdir = tmp_path / "a run"
    nodes = [*LOCAL, "--nnodes=2", f"--coordinator={free_coordinator()}"]
    words = job.words(workdir, ENDLESS)[1:]
    first, second = (
        start([*nodes, f"--node-rank={rank}", *words], env=quick(), start_new_session=True)
        for rank in (0, 1)
    )
    wait_until(lambda: last_logged_step(workdir) >= 3, first, second)
    # A terminal sends it to the whole group.
    os.killpg(second.pid, signal.SIGINT)
    assert second.ends_with(75).messages.startswith("[1] Saving, then stopping.")
    assert all(line.startswith("[0] ") for line in first.ends_with(75).messages.splitlines())
    assert_follows(workdir, alone, saved_steps(workdir)[-1])


@pytest.mark.slow
@needs("mpirun", "ip", root=True)
def test_a_job_under_mpirun_saves_on_sigterm(tmp_path, job, start, alone):
    workdir = tmp_path / "a run"
    # mpirun listens on every interface, so it gets a network that has only loopback.
    private = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    private += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    options = ["-n", "2", "--oversubscribe", "--allow-run-as-root"]
    script = [LAUNCH / "mpi.sh", *options, "--", *job.words(workdir, ENDLESS)[1:]]
    process = start([*private, *script], env=quick(PYTHON=sys.executable))
    wait_until(lambda: last_logged_step(workdir) >= 3, process)
    psutil.Process(process.pid).children()[0].terminate()
    assert "2 x cpu in 2 processes" in process.ends_with(75).messages
    assert_follows(workdir, alone, saved_steps(workdir)[-1])


@pytest.fixture
def slurm(tmp_path_factory, start):
    """Runs a command of a private Slurm, and returns its output."""
    folder = tmp_path_factory.mktemp("slurm")
    private = ["unshare", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
    daemons = start([*private, REPOSITORY / "tests/cluster/private_slurm.sh", folder])
    wait_until((folder / "slurmctld.pid").exists, daemons)
    [inside] = psutil.Process(daemons.pid).children()
    enter = ["nsenter", f"--target={inside.pid}", "--net", "--pid", "--uts", "--mount"]

    def slurm(*words, **variables):
        environ = quick(SLURM_CONF=str(folder / "slurm.conf"), **variables)
        return subprocess.check_output([*enter, *words], env=environ, text=True, timeout=60).strip()

    wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", daemons)
    yield slurm
    daemons.kill()


@pytest.mark.slow
@needs("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter", root=True)
def test_a_staged_slurm_job_is_requeued_cancelled_and_finished(tmp_path, job, slurm, alone):
    workdir, log, disk = tmp_path / "a run", tmp_path / "log", tmp_path / "local & disk"
    with tarfile.open(archive := tmp_path / "the corpus.tar", "w") as tar:
        tar.add(job.folder / "train", "speech")

    def submit(settings):
        words = job.words(workdir, settings | {"data.train": "{stage}/speech"})[1:]
        options = ["--parsable", "--ntasks=2", "--gpus-per-task=1", f"--output={log}"]
        script = [LAUNCH / "slurm.sh", "--stage", archive, *words]
        return slurm("sbatch", *options, *script, PYTHON=sys.executable, STAGE_DIR=str(disk))

    def await_job(number, condition):
        def is_queued():
            time.sleep(0.5)
            return slurm("squeue", "--noheader", f"--jobs={number}")

        wait_until(lambda: condition() or not is_queued())
        return slurm("scontrol", "show", "job", number)

    first = submit(ENDLESS)
    await_job(first, lambda: last_logged_step(workdir) >= 3)
    # What Slurm does before the time limit, without the wait for it.
    slurm("scancel", "--batch", "--signal=USR1", first)
    await_job(first, lambda: "Stopped at step" in log.read_text())
    requeued_at = saved_steps(workdir)[-1]
    assert "Restarts=1" in await_job(first, lambda: last_logged_step(workdir) > requeued_at)
    assert f"resuming after step {requeued_at}\n" in log.read_text()

    slurm("scancel", first)
    assert "JobState=CANCELLED" in await_job(first, lambda: False)
    cancelled_at = saved_steps(workdir)[-1]
    assert cancelled_at == last_logged_step(workdir)
    assert log.read_text().count("Stopped at step") == 2

    # Another job stages the corpus at another path.
    second = submit(ENDLESS | {"train.steps": cancelled_at + 2})
    assert "JobState=COMPLETED" in await_job(second, lambda: False), log.read_text()
    assert log.read_text().count("2 x cpu in 2 processes") == 3
    assert_follows(workdir, alone, cancelled_at + 2)
    assert not (disk / f"bestrq-{second}").exists()
