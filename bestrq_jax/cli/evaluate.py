"""`bestrq evaluate`."""

import argparse
import json

from bestrq_jax.cli.options import add_decoding_arguments, add_run_arguments, decoding_settings
from bestrq_jax.cli.runtime import prepare_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="folders or manifests, separated by commas")
    parser.add_argument("--root", help="what $data_root means; default: the manifest's folder")
    parser.add_argument(
        "--details",
        metavar="FILE",
        help="for each utterance's result, such as its aligned errors; default: in RUN/evaluations",
    )
    for name, what in (("noise", "noise"), ("rir", "room responses")):
        parser.add_argument(
            f"--{name}", metavar="DATA", help=f"the {what} for enhancement; default: the run's"
        )
    add_decoding_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prepare_process()
    from bestrq_jax.inference.evaluation import evaluate
    from bestrq_jax.training.metrics_log import without_nan

    scores = evaluate(
        args.run_path,
        args.data,
        root=args.root,
        step=args.step,
        precision=args.precision,
        trust_code=args.trust_code,
        decode=decoding_settings(args),
        sounds={"noise": args.noise, "rir": args.rir},
        details=args.details,
    )
    print(json.dumps(without_nan(scores)))
