"""`bestrq report`."""

import argparse

from bestrq_jax.cli.runtime import prepare_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="up to ten runs' directories")
    parser.add_argument("--out", required=True, metavar="FILE.html", help="the page to write")
    examples = parser.add_mutually_exclusive_group()
    examples.add_argument("--data", help="what to take examples from; default: the validation data")
    examples.add_argument(
        "--no-examples", action="store_true", help="run no model, and embed no audio or transcript"
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="let a run import a task that is not built in"
    )


def run(args: argparse.Namespace) -> None:
    prepare_process()
    from bestrq_jax.report.page import write_report
    from bestrq_jax.training.compilation_cache import mending_cache

    with mending_cache():
        options = {"examples": not args.no_examples, "trust_code": args.trust_code}
        write_report(args.runs, args.out, data=args.data, **options)
