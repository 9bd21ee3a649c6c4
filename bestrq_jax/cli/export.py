"""`bestrq export`."""

import argparse

from bestrq_jax.cli.options import add_run_arguments
from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.torch_compat.files import CKPT, SAFETENSORS

_FORMATS = {"both": (CKPT, SAFETENSORS), "torch": (CKPT,), "safetensors": (SAFETENSORS,)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, computes=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write into")
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        default="both",
        help="torch: .ckpt files, which SpeechBrain loads; safetensors needs no PyTorch",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in DIR")


def run(args: argparse.Namespace) -> None:
    prepare_process()
    from bestrq_jax.training.exporting import export_run

    export_run(
        args.run_path,
        args.out,
        step=args.step,
        suffixes=_FORMATS[args.format],
        overwrite=args.overwrite,
        trust_code=args.trust_code,
    )
