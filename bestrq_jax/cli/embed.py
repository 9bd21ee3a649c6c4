"""`bestrq embed`."""

import argparse

from bestrq_jax.cli.options import add_run_arguments
from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.errors import UserError
from bestrq_jax.inference.windows import WINDOW_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders or manifests")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the .npy files")
    parser.add_argument(
        "--layer",
        type=layer,
        default=-1,
        metavar="N|all",
        help="0 is the first layer's input; default: the last",
    )
    parser.add_argument(
        "--chunk-size", type=int, metavar="FRAMES", help="encode in chunks; default: full context"
    )
    parser.add_argument(
        "--left-chunks", type=int, metavar="N", help="earlier chunks in view; default: all"
    )
    parser.add_argument("--channel", type=int, metavar="N", help="from 0; default: their average")
    parser.add_argument("--root", help="what $data_root means; default: the manifest's folder")
    parser.add_argument(
        "--window-seconds",
        type=float,
        default=WINDOW_SECONDS,
        metavar="S",
        help="longer audio is encoded in overlapping windows; default: %(default)g",
    )
    parser.add_argument(
        "--batch-seconds", type=float, metavar="S", help="audio in one call; it decides memory only"
    )


def run(args: argparse.Namespace) -> None:
    prepare_process()
    from bestrq_jax.data.preparing import describe_time
    from bestrq_jax.inference.model import load
    from bestrq_jax.training.compilation_cache import mending_cache

    with mending_cache():
        model = load(
            args.run_path, step=args.step, precision=args.precision, trust_code=args.trust_code
        )
        written = model.embed_to_folder(
            args.audio,
            args.out,
            layer=args.layer,
            chunk_size=args.chunk_size,
            left_chunks=args.left_chunks,
            channel=args.channel,
            root=args.root,
            window_seconds=args.window_seconds,
            batch_seconds=args.batch_seconds,
        )
    count = len(written.files)
    print(f"{args.out}: {count:,} file{'s' * (count != 1)}, {describe_time(written.seconds)}")
    if written.left_out:
        raise UserError(
            f"{written.left_out:,} of {count + written.left_out:,} inputs could not be embedded;"
            " the warnings say why."
        )


def layer(text: str) -> int | str:
    return text if text == "all" else int(text)
