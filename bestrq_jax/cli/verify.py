"""`bestrq verify`."""

import argparse
import json

from bestrq_jax.cli import options
from bestrq_jax.cli.classify import add_window_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    parser.add_argument("first", metavar="A", help="an audio file")
    parser.add_argument("second", metavar="B", help="another")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="a score above it means one speaker; default: fitted on validation's pairs",
    )
    parser.add_argument("--channel", type=int, metavar="N", help="from 0; default: their average")
    add_window_argument(parser)


def run(args: argparse.Namespace) -> None:
    with options.loaded(args, "verify", "speaker_id") as model:
        verdict = model.verify(
            args.first,
            args.second,
            threshold=args.threshold,
            channel=args.channel,
            window_seconds=args.window_seconds,
        )
    print(json.dumps(verdict._asdict()))
