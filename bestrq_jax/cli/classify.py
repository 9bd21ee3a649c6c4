"""`bestrq classify`."""

import argparse
from typing import Any

from bestrq_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    options.add_audio_arguments(parser)
    add_window_argument(parser)


def add_window_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--window-seconds",
        type=float,
        metavar="S",
        help="longer audio gives the mean of its windows; default: the run's data.max_seconds",
    )


def run(args: argparse.Namespace) -> None:
    with options.loaded(args, "classify", "speaker_id") as model:
        from bestrq_jax.inference.clips import gather_named

        inputs: Any = gather_named(
            args.audio, channel=args.channel, root=args.root, warn_renamed=False
        )
        found = model.classify_inputs(
            inputs, window_seconds=args.window_seconds, batch_seconds=args.batch_seconds
        )
    for index, (label, probability) in sorted(found.items()):
        # A manifest's cell may hold a tab or a line break.
        print(f"{inputs.clips[index].utterance.path}\t{' '.join(label.split())}\t{probability:.4f}")
    left_out = inputs.left_out + len(inputs.clips) - len(found)
    options.refuse_partial(len(found), left_out, "classified")
