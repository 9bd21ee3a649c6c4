"""Signals, errors and deaths."""

import signal
import sys

import pytest

from tests.cluster.hosts import (
    PATIENCE_SECONDS,
    free_coordinator,
    meddled,
    member,
    saved_steps,
    wait_until,
)
from tests.support import assert_same_weights, bestrq, command, logged, train_tiny, train_words

# Its main thread is in a call that Python cannot interrupt, as when JAX compiles.
BLOCKED = """
import ctypes, sys
from bestrq_jax.training.signals import stop_on_signals
with stop_on_signals() as stop:
    if sys.argv[1] == "training":
        stop.defer()
    print("ready", flush=True)
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""


def start_blocked(start, stage):
    process = start([sys.executable, "-c", BLOCKED, stage])
    wait_until(lambda: process.output, process)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_before_training_ends_the_process_at_once(start, number):
    process = start_blocked(start, "starting")
    process.send_signal(number)
    assert "Stopped before training" in process.ends_with(75).messages


def test_only_a_second_ctrl_c_ends_without_saving(start):
    process = start_blocked(start, "training")
    numbers = [signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    for count, number in enumerate(numbers, 1):
        process.send_signal(number)
        wait_until(lambda count=count: process.messages.count("Saving") == count, process)
    process.send_signal(signal.SIGINT)
    process.ends_with(130)


def test_four_steps_a_signal_and_six_more_equal_ten(tmp_path, tiny_corpus, start):
    stopped, unbroken, ten = tmp_path / "stopped", tmp_path / "unbroken", {"train.steps": 10}
    start(meddled("SIGINT", *train_words(stopped, tiny_corpus, ten))).ends_with(75)
    assert saved_steps(stopped) == [4]
    for workdir in (stopped, unbroken):
        train_tiny(workdir, tiny_corpus, ten)
    for name in ("step", "audio_seconds", "learning_rate", "loss"):
        assert logged(stopped, name=name) == logged(unbroken, name=name)
    assert_same_weights(stopped, unbroken)


def test_a_signal_before_the_others_have_joined_stops_them_all(tmp_path, job, start):
    words, coordinator = job.words(tmp_path), free_coordinator()
    leader = start(command(*words, *member(0, coordinator)))
    wait_until(lambda: "Waiting for 2 processes" in leader.messages, leader)
    leader.terminate()
    start(command(*words, *member(1, coordinator))).ends_with(75)
    leader.ends_with(75)


def test_a_long_scan_outlives_a_second_run_and_stops_on_a_waiting_process_signal(
    tmp_path, job, start_pair
):
    leader, waiting = start_pair(job.words(tmp_path), ("long-scan", "none"))
    wait_until(lambda: leader.reported("scanning"), leader, waiting)
    again = bestrq(*waiting.args[3:], status=1)
    assert again.stderr.startswith(f"error: another run is live in {tmp_path}")
    waiting.send_signal(signal.SIGUSR1)
    for process in (leader, waiting):
        assert "Traceback" not in process.ends_with(75).messages


def test_processes_with_different_settings_are_refused(tmp_path, job, start):
    coordinator = free_coordinator()
    leader, other = (
        start(command(*job.words(tmp_path, {"seed": rank}), *member(rank, coordinator)))
        for rank in (0, 1)
    )
    assert other.ends_with(1).messages.startswith("error: seed is 1 here, but 0 in process 0.")
    assert leader.ends_with(1).messages.endswith("error: process 1 failed. Its output says why.\n")


@pytest.mark.slow
@pytest.mark.parametrize(("accident", "rank"), [("raise", 0), ("SIGKILL", 0), ("SIGKILL", 1)])
def test_when_one_process_fails_the_other_ends(tmp_path, job, start_pair, accident, rank):
    accidents = [accident if each == rank else "none" for each in (0, 1)]
    processes = start_pair(job.words(tmp_path), accidents)
    if accident == "raise":
        assert "ZeroDivisionError: an accident" in processes[rank].ends_with(1).messages
    else:
        processes[rank].ends_with(-signal.SIGKILL)
    assert processes[1 - rank].wait(PATIENCE_SECONDS) not in (0, 75)
