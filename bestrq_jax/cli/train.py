"""`bestrq train`."""

import argparse
import os
import shlex
import sys
from functools import partial
from importlib import resources
from pathlib import Path

from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.training import cluster
from bestrq_jax.training.config import Request, parse_overrides, read_config
from bestrq_jax.training.membership import Flags, find_membership
from bestrq_jax.training.run import Run
from bestrq_jax.training.signals import STOPPED, StopRequest, stop_on_signals

_PROGRAM = "python -m bestrq_jax.main"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Set any value with --config.KEY=VALUE, as --config.data.train=FOLDER. Without data.train,"
        " a demo runs on a built-in sample. The same command resumes a run."
    )
    parser.add_argument(
        "--config",
        default="configs/bestrq.py",
        metavar="FILE[:PRESET,...]",
        help="default: %(default)s",
    )
    parser.add_argument("--workdir", help="the run's directory; default: runs/<config>-<presets>")
    parser.add_argument(
        "--profile", action="store_true", help="write a trace of five updates into the run"
    )
    several = parser.add_argument_group(
        "several processes", "Under srun and mpirun, these are read from the environment."
    )
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num_processes", type=int, metavar="N")
    several.add_argument("--process_id", type=int, metavar="I")
    several.add_argument(
        "--processes_per_node", type=int, metavar="K", help="how many share a host's GPUs"
    )
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    flags = Flags(*(getattr(args, name) for name in Flags._fields))
    membership = find_membership(flags, os.environ)
    with stop_on_signals(cluster.end if membership else os._exit) as stop:
        overrides = parse_overrides(args.overrides)
        request = read_config(args.config, overrides)
        demo = request.config.data.train is None
        if demo:
            if membership:
                raise UserError("data.train is not set. Several processes never run the demo.")
            request = demo_request(args.config, request, overrides)
        prepare_process(training=True, deterministic=request.config.train.deterministic)
        workdir = Path(args.workdir or request.default_workdir)
        command = f"{_PROGRAM} {shlex.join(args.words[1:])}"
        work = partial(_train, request, workdir, command, stop, args.profile)
        if membership:
            # Before joining: a second process of some rank would bring the live run down.
            Run(workdir).refuse_if_live()
            cluster.run_as_member(membership, work)
        if status := work():
            sys.exit(status)
    if demo:
        file = shlex.quote(args.config.partition(":")[0])
        small = ":small" * ("small" in request.known_presets)
        aside = " (drop :small for the full-size model)" * bool(small)
        # A config with no features reads text.
        reads_text = "vocabulary" in request.config.model and "mels" not in request.config.model
        own, source = ("text", "FILE") if reads_text else ("audio", "FOLDER")
        say(f"That was the demo. For your own {own}{aside}:")
        say(f"  {_PROGRAM} --config {file}{small} --config.data.train={source}")


def _train(request: Request, workdir: Path, command: str, stop: StopRequest, profile: bool) -> int:
    """Returns the exit status."""
    from bestrq_jax.training.trainer import train

    return 0 if train(request, workdir, command=command, stop=stop, profile=profile) else STOPPED


def demo_request(spec: str, request: Request, overrides: dict[str, str]) -> Request:
    """What takes the place of a `request` that has no data."""
    say("No data.train was given, so the demo preset runs on the built-in, synthetic sample.")
    presets = [*(name for name in request.presets if name != "demo"), "demo"]
    sample = resources.files("bestrq_jax.data") / "sample"
    data = {"data.train": str(sample / "speech.csv")}
    if request.config.augment.noise:
        data["data.noise"] = str(sample / "noise")
    spec = f"{spec.partition(':')[0]}:{','.join(presets)}"
    return read_config(spec, data | overrides | {"data.train": data["data.train"]})
