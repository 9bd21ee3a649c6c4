"""`bestrq embed`."""

import argparse

from bestrq_jax.cli import options
from bestrq_jax.errors import UserError
from bestrq_jax.inference.windows import WINDOW_SECONDS

_OF_FRAMES = ("layer", "chunk_size", "left_chunks")
_OPTIONS = (*_OF_FRAMES, "channel", "root", "window_seconds", "batch_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    options.add_audio_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the .npy files")
    parser.add_argument(
        "--layer",
        type=layer,
        metavar="N|all",
        help="0 is the first layer's input; default: the last",
    )
    options.add_chunk_arguments(parser)
    parser.add_argument(
        "--window-seconds",
        type=float,
        metavar="S",
        help=f"longer audio is encoded in windows; default: {WINDOW_SECONDS:g}",
    )


def run(args: argparse.Namespace) -> None:
    given = options.given(args, _OPTIONS)
    with options.loaded(args, "embed", "bestrq") as model:
        if hasattr(model, "verify") and (unfit := [name for name in _OF_FRAMES if name in given]):
            raise UserError(
                f"--{unfit[0].replace('_', '-')} is for an encoder's frames, and this run gives one"
                " vector a file. Drop it."
            )
        written = model.embed_to_folder(args.audio, args.out, **given)
    options.conclude(args.out, written, "embedded")


def layer(text: str) -> int | str:
    return text if text == "all" else int(text)
