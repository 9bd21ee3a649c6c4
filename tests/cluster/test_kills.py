"""Kills at random moments, and a disk that fills up."""

import os
import random
import shutil
import signal
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import ENDLESS, last_logged_step, needs, saved_steps, wait_until
from tests.support import assert_same_weights, command, logged, train_tiny, train_words

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("BESTRQ_TEST_KILLS", "5"))
LATEST_SECONDS = {"starting": 4, "saving": 0.2, "training": 1.5, "pruning": 0.02}
"""How long after each moment's beginning a kill may come."""
INTERVALS = {"train.checkpoint_every": 2, "train.eval_every": 6}


def unfinished(workdir):
    """What saving and pruning have under way."""
    return list(workdir.glob("checkpoints/unfinished-*"))


def await_moment(moment, process, workdir, rng):
    resumed = max(saved_steps(workdir), default=0)
    if moment == "starting":
        # Nothing is written before the lock is taken.
        files, lock = psutil.Process(process.pid).open_files, str(workdir / ".lock")
        wait_until(lambda: lock in [file.path for file in files()], process)
    else:
        # By the first step, what earlier kills left has been cleared.
        wait_until(lambda: " train: loss" in process.messages, process)
    if moment == "saving":
        wait_until(lambda: unfinished(workdir), process)
    elif moment != "starting":
        # So that the run gets on, however slow the machine. Pruning follows each new checkpoint.
        wait_until(lambda: max(saved_steps(workdir), default=0) >= resumed + 4, process)
    time.sleep(rng.uniform(0, LATEST_SECONDS[moment]))


def test_kills_at_random_moments_change_no_bit(tmp_path, tiny_corpus, start):
    workdir, rng = tmp_path / "killed", random.Random(0)
    # A cache of its own: the kills strike its writing too, and later starts run what it holds.
    environ = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    words, in_mid_save = train_words(workdir, tiny_corpus, ENDLESS | INTERVALS), 0
    for moment in islice(cycle(LATEST_SECONDS), KILLS):
        process = start(command(*words), env=environ)
        await_moment(moment, process, workdir, rng)
        process.kill()
        assert "warning" not in process.ends_with(-signal.SIGKILL).messages.lower()
        in_mid_save += moment != "starting" and bool(unfinished(workdir))

    finish = INTERVALS | {"train.steps": last_logged_step(workdir) + 3, "train.epochs": 10**5}
    start(command(*train_words(workdir, tiny_corpus, finish)), env=environ).ends_with(0)
    unbroken = train_tiny(tmp_path / "unbroken", tiny_corpus, finish)
    print(f"{KILLS} kills, {in_mid_save} in mid-save, over {finish['train.steps']} steps")
    assert in_mid_save > 0
    assert_same_weights(workdir, unbroken)
    for split in ("train", "valid"):
        for name in ("step", "loss"):
            assert logged(workdir, split, name) == logged(unbroken, split, name)
    assert saved_steps(workdir) == saved_steps(unbroken)
    assert not unfinished(workdir)


@needs("nsenter", "mount", root=True)
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(
    tmp_path, tiny_corpus, tiny_run, start
):
    # A mount namespace, so that the small disk goes with the process that holds it.
    mount = 'mount -t tmpfs -o size=8m small "$1" && echo made && exec sleep 900'
    holder = start(["unshare", "--mount", "sh", "-c", mount, "-", tmp_path])
    wait_until(lambda: holder.output, holder)
    disk = Path(f"/proc/{holder.pid}/root{tmp_path}")
    train_tiny(disk / "run", tiny_corpus, {"train.steps": 4})
    words = train_words(tmp_path / "run", tiny_corpus)
    resume = ["nsenter", f"--target={holder.pid}", "--mount", *command(*words)]

    for room, failure in ((0, "could not write in"), (2**16, "could not save checkpoint 6")):
        (disk / "ballast").write_bytes(b"")
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        errors = start(resume).ends_with(1).messages
        assert "Traceback" not in errors
        assert errors.splitlines()[-2].startswith(f"error: {failure}")
        assert "No space left on device" in errors
    (disk / "ballast").unlink()
    assert "resuming after step 4" in start(resume).ends_with(0).messages
    assert logged(disk / "run", name="loss") == logged(tiny_run, name="loss")
    assert_same_weights(disk / "run", tiny_run)
