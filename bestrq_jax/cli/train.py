"""`bestrq train`."""

import argparse
import shlex
import sys
from importlib import resources
from pathlib import Path

from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.training.config import Request, parse_overrides, read_config
from bestrq_jax.training.signals import STOPPED, stop_on_signals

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
    several = parser.add_argument_group("several processes")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num_processes", type=int, metavar="N")
    several.add_argument("--process_id", type=int, metavar="I")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    overrides = parse_overrides(args.overrides)
    request = read_config(args.config, overrides)
    if args.workdir is not None and not args.workdir.strip():
        raise UserError("--workdir is empty. Is a shell variable unset?")
    several = (args.num_processes or 1) > 1
    demo = request.config.data.train is None
    if demo:
        if several:
            raise UserError("data.train is not set. Several processes never run the demo.")
        request = _demo(args.config, request, overrides)
    prepare_process(deterministic=request.config.train.deterministic)

    with stop_on_signals() as stop:
        from bestrq_jax.training import cluster
        from bestrq_jax.training.trainer import train

        if several:
            cluster.join(cluster.Membership(args.coordinator, args.num_processes, args.process_id))
        workdir = Path(args.workdir or request.default_workdir)
        command = f"{_PROGRAM} {shlex.join(args.words[1:])}"
        if not train(request, workdir, command=command, stop=stop):
            sys.exit(STOPPED)
    if demo:
        file = shlex.quote(args.config.partition(":")[0])
        say("That was the demo. For your own audio (drop :small for the full-size model):")
        say(f"  {_PROGRAM} --config {file}:small --config.data.train=FOLDER")


def _demo(spec: str, request: Request, overrides: dict[str, str]) -> Request:
    say("No data.train was given, so the demo preset runs on the built-in, synthetic sample.")
    presets = [*(name for name in request.presets if name != "demo"), "demo"]
    sample = resources.files("bestrq_jax.data") / "sample" / "speech.csv"
    spec = f"{spec.partition(':')[0]}:{','.join(presets)}"
    return read_config(spec, overrides | {"data.train": str(sample)})
