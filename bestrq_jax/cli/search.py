"""`bestrq search`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.cli.train import demo_request
from bestrq_jax.console import say
from bestrq_jax.errors import UserError
from bestrq_jax.training.config import parse_overrides, read_config
from bestrq_jax.training.signals import STOPPED, stop_on_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Set any value for all trials with --config.KEY=VALUE. The same command resumes a search,"
        " or adds a worker to it."
    )
    parser.add_argument("--config", required=True, metavar="FILE[:PRESET,...]")
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the search's directory")
    parser.add_argument(
        "--trials", type=int, required=True, metavar="N", help="in all, over workers and restarts"
    )
    parser.add_argument(
        "--space",
        action="append",
        default=[],
        metavar="KEY=RANGE",
        help="A,B,C or LOW:HIGH or LOW:HIGH:log; adds to the config's SEARCH, or replaces a key's",
    )
    parser.add_argument("--no-pruning", action="store_true", help="train every trial to its end")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    if args.trials < 1:
        raise UserError(f"--trials is {args.trials}, but must be 1 or more.")
    if not find_spec("optuna"):
        raise UserError('a search needs Optuna. Install it with `pip install "optuna>=4.4"`.')
    overrides = parse_overrides(args.overrides)
    request = read_config(args.config, overrides)
    if request.config.data.train is None:
        request = demo_request(args.config, request, overrides)
    prepare_process()
    from bestrq_jax.search.processes import Stopped
    from bestrq_jax.search.searching import search

    file = Path(args.config.partition(":")[0]).expanduser()
    # A built-in config is found from anywhere by its name.
    spec = f"{file.absolute() if file.is_file() else file}:{','.join(request.presets)}".rstrip(":")
    try:
        with stop_on_signals() as stop:
            best = search(
                request,
                spec,
                Path(args.workdir),
                trials=args.trials,
                spaces=args.space,
                prune=not args.no_pruning,
                prepare=prepare_process,
                stop=stop,
            )
    except Stopped:
        say("Stopped. Run the same command to resume.")
        sys.exit(STOPPED)
    if best:
        print(best["command"])
