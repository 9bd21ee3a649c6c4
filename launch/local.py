#!/usr/bin/env python3
"""Starts this host's training processes, labels their output, and ends all when one fails.

    python launch/local.py --nproc-per-node 8 -- --config.data.train=FOLDER

On several hosts, run it on each with --nnodes, its own --node-rank, and the same --coordinator.
"""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

# Finished, and stopped by a signal after saving.
ORDERLY = (0, os.EX_TEMPFAIL)
# The others usually end by themselves, and say why.
GRACE_SECONDS = 5
PR_SET_PDEATHSIG = 1

printing = threading.Lock()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--nproc-per-node", type=int, default=1, help="they share the host's GPUs")
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, help="from 0")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="an address of node 0")
    args, rest = parser.parse_known_args()
    args.training = rest[1:] if rest[:1] == ["--"] else rest
    if min(args.nproc_per_node, args.nnodes) < 1:
        parser.error("--nproc-per-node and --nnodes must be 1 or more")
    if args.nnodes > 1 and (args.node_rank is None or not args.coordinator):
        parser.error("several nodes need --node-rank and --coordinator")
    args.node_rank = args.node_rank or 0
    if not 0 <= args.node_rank < args.nnodes:
        parser.error(f"--node-rank must be from 0 to {args.nnodes - 1}")
    if not args.coordinator:
        with socket.create_server(("127.0.0.1", 0)) as free:
            args.coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    return args


def start(args: argparse.Namespace, rank: int) -> subprocess.Popen[bytes]:
    membership = [
        f"--coordinator={args.coordinator}",
        f"--num_processes={args.nnodes * args.nproc_per_node}",
        f"--process_id={rank}",
        f"--processes_per_node={args.nproc_per_node}",
    ]
    return subprocess.Popen(
        [sys.executable, "-m", "bestrq_jax.main", *args.training, *membership],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # Out of the terminal's reach, or one Ctrl-C would arrive twice and mean "do not save".
        start_new_session=True,
        preexec_fn=die_with_launcher if sys.platform == "linux" else None,
    )


def die_with_launcher() -> None:
    """Otherwise a killed launcher would leave processes that hold the GPUs and the run's lock."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def relay(label: str, source: IO[bytes], target: int) -> None:
    for line in source:
        write(target, label.encode() + line)


def write(target: int, line: bytes) -> None:
    # A closed output must not keep the processes from saving.
    with printing, suppress(OSError):
        os.write(target, line)


def supervise(children: dict[int, subprocess.Popen[bytes]], forwarded: set[int]) -> int:
    """Returns the status of the first to fail, or else the one that all share."""
    while True:
        statuses = {rank: child.poll() for rank, child in children.items()}
        ended = {rank: status for rank, status in statuses.items() if status is not None}
        if failed := [rank for rank, status in ended.items() if status not in ORDERLY]:
            break
        if len(ended) == len(children):
            return max(ended.values())
        time.sleep(0.1)
    status, deadline = ended[failed[0]], time.monotonic() + GRACE_SECONDS
    for child in children.values():
        with suppress(subprocess.TimeoutExpired):
            child.wait(deadline - time.monotonic())
        child.kill()
        child.wait()
    # Only a process too young to have begun anything dies of a request to stop.
    if -status in forwarded:
        return os.EX_TEMPFAIL
    how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    write(2, f"error: process {failed[0]} {how}, so all have been ended.\n".encode())
    return status if status > 0 else 128 - status


def main() -> None:
    args = parse_arguments()
    first = args.node_rank * args.nproc_per_node
    children = {rank: start(args, rank) for rank in range(first, first + args.nproc_per_node)}
    forwarded: set[int] = set()

    def forward(number: int, frame: object) -> None:
        forwarded.add(number)
        for child in children.values():
            child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, forward)
    relays = [
        threading.Thread(target=relay, args=(f"[{rank}] ", source, target))
        for rank, child in children.items()
        for source, target in ((child.stdout, 1), (child.stderr, 2))
    ]
    for thread in relays:
        thread.start()
    sys.exit(supervise(children, forwarded))


if __name__ == "__main__":
    main()
