"""`bestrq enhance`."""

import argparse

from bestrq_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    options.add_audio_arguments(parser, channels="all, each enhanced by itself")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the .wav files")
    parser.add_argument("--pcm16", action="store_true", help="write 16-bit PCM, not 32-bit floats")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier outputs")


def run(args: argparse.Namespace) -> None:
    with options.loaded(args, "enhance", "enhancement") as model:
        written = model.enhance_to_folder(
            args.audio,
            args.out,
            channel=args.channel,
            root=args.root,
            batch_seconds=args.batch_seconds,
            pcm16=args.pcm16,
            overwrite=args.overwrite,
        )
    options.conclude(args.out, written, "enhanced")
