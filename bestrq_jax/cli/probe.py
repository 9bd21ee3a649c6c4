"""`bestrq probe`."""

import argparse
import json

from bestrq_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    parser.add_argument("--train", required=True, metavar="DATA", help="what the probe learns from")
    parser.add_argument("--test", required=True, metavar="DATA", help="what its error is on")
    parser.add_argument(
        "--target", required=True, metavar="COLUMN", help="a label, as spk_id; or wrd, by CTC"
    )
    parser.add_argument("--root", help="what $data_root means; default: the manifest's folder")
    parser.add_argument(
        "--hours", type=float, help="the most audio of each side; default: 1 for wrd, else 10"
    )
    parser.add_argument("--updates", type=int, default=3000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the probe and the random encoder")
    parser.add_argument(
        "--no-baselines", action="store_true", help="only the pretrained features, to compare runs"
    )


def run(args: argparse.Namespace) -> None:
    with options.loaded(args, "embed", "bestrq") as model:
        from bestrq_jax.inference.probing import probe

        result = probe(
            model.saved,
            args.train,
            args.test,
            args.target,
            root=args.root,
            hours=args.hours,
            steps=args.updates,
            seed=args.seed,
            precision=args.precision,
            baselines=not args.no_baselines,
        )
    print(json.dumps(result))
