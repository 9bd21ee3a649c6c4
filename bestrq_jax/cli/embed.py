"""`bestrq embed`."""

import argparse

from bestrq_jax.cli import options
from bestrq_jax.inference.windows import WINDOW_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    options.add_audio_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the .npy files")
    parser.add_argument(
        "--layer",
        type=layer,
        default=-1,
        metavar="N|all",
        help="0 is the first layer's input; default: the last",
    )
    options.add_chunk_arguments(parser)
    parser.add_argument(
        "--window-seconds",
        type=float,
        default=WINDOW_SECONDS,
        metavar="S",
        help="longer audio is encoded in overlapping windows; default: %(default)g",
    )


def run(args: argparse.Namespace) -> None:
    from bestrq_jax.data.preparing import describe_time

    with options.loaded(args, "embed", "bestrq") as model:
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
    options.refuse_partial(count, written.left_out, "embedded")


def layer(text: str) -> int | str:
    return text if text == "all" else int(text)
