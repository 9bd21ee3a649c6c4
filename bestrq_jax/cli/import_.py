"""`bestrq import`."""

import argparse
import shlex

from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.console import say
from bestrq_jax.training.config import parse_overrides, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Sizes are read from the tensors. Set any other value with --config.KEY=VALUE."
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint's folder, the save/ above it (for the newest), an export, or a model on"
        " Hugging Face: speechbrain/MODEL or hf://OWNER/MODEL",
    )
    parser.add_argument(
        "--config",
        default="configs/bestrq.py",
        metavar="FILE[:PRESET,...]",
        help="default: %(default)s",
    )
    parser.add_argument("--out", required=True, metavar="RUN", help="a new or empty folder")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    overrides = parse_overrides(args.overrides)
    request = read_config(args.config, overrides)
    prepare_process()
    from bestrq_jax.training.importing import import_run
    from bestrq_jax.training.task_code import task_class

    import_run(args.source, request, args.out, command=shlex.join(["bestrq", *args.words]))
    if (
        converter := task_class(request.config.task, trust_code=True).converter
    ) and not converter.resumable:
        return
    flags = [
        f"--config.{key}={value}" for key, value in ({"data.train": "FOLDER"} | overrides).items()
    ]
    resume = ["bestrq", "train", f"--config={args.config}", f"--workdir={args.out}", *flags]
    say(f"To go on pretraining: {shlex.join(resume)}")
