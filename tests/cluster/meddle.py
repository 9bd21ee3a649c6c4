"""`bestrq`, with one of the accidents below: `python meddle.py ACCIDENT WORDS...`.

They strike at exact steps, which a test cannot do from outside. Each process also prints which
training rows it loads, which steps it saves, and where it listens.
"""

import json
import os
import signal
import sys
import time

import psutil

from bestrq_jax.cli import main
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.loop import Loop

STRIKES_AT = 4


def before(owner, name, action):
    original = getattr(owner, name)

    def meddled(*args, **options):
        action(*args)
        return original(*args, **options)

    setattr(owner, name, meddled)


def report(kind, value):
    os.write(1, (json.dumps([kind, value]) + "\n").encode())


def report_row(task, utterance, rng, training):
    if training:
        _, epoch, row = rng.bit_generator.seed_seq.entropy
        report("row", [epoch, row])


def report_save(checkpoints, progress):
    report("save", progress.step)
    for socket in psutil.Process().net_connections():
        if socket.status == psutil.CONN_LISTEN:
            report("listens", socket.laddr.ip.removeprefix("::ffff:"))


def strike(loop):
    step = loop.progress.step + 1
    if accident == "slow":
        time.sleep(0.02)
        # Only this process's clock says that a checkpoint is due.
        if step % 17 == 0:
            loop._saved_at -= 3600
    elif step == STRIKES_AT and accident == "raise":
        raise ZeroDivisionError("an accident")
    elif step == STRIKES_AT and accident.startswith("SIG"):
        signal.raise_signal(getattr(signal, accident))


def scan_for_ever(*args):
    report("scanning", True)
    time.sleep(600)


if __name__ == "__main__":
    accident, *words = sys.argv[1:]
    before(Pretraining, "load", report_row)
    before(Checkpoints, "save", report_save)
    before(Loop, "_apply", strike)
    if accident == "long-scan":
        before(Pretraining, "prepare", scan_for_ever)
    main(words)
