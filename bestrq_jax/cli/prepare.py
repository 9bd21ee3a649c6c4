"""`bestrq prepare`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, manifest or audio file; several with commas"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.csv", help="the manifest to write"
    )
    parser.add_argument("--root", metavar="DIR", help="what $data_root means in a manifest")
    parser.add_argument("--splits", metavar="A,B", help="the subfolders to use; by default all")


def run(args: argparse.Namespace) -> None:
    from bestrq_jax.data.preparing import prepare

    print(prepare(args.source, args.out, root=args.root, splits=args.splits))
