"""`bestrq download`."""

import argparse
import shlex
from pathlib import Path

from bestrq_jax.data.catalogue import CATALOGUE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "corpora:\n" + "\n".join(
        f"  {name:29}{corpus.about}" for name, corpus in CATALOGUE.items()
    )
    parser.add_argument("name", metavar="NAME", help="one of the corpora below")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder to unpack into"
    )
    parser.add_argument("--mirror", metavar="URL", help="a folder that serves the same archives")


def run(args: argparse.Namespace) -> None:
    from bestrq_jax.data.downloading import download

    corpus = download(args.name, args.out, mirror=args.mirror)
    print(f"{args.name} is ready. Use {corpus.use.format(out=shlex.quote(str(args.out)))}")
