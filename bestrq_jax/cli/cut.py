"""`bestrq cut`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a recording, or a folder of them"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder for the pieces"
    )
    parser.add_argument(
        "--target-seconds", type=float, default=20, metavar="S", help="a piece's length (20)"
    )
    parser.add_argument(
        "--channel", type=int, metavar="N", help="the channel to keep, from 0 (their average)"
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="recordings cut at once (one for each core)"
    )


def run(args: argparse.Namespace) -> None:
    from bestrq_jax.data.cutting import cut
    from bestrq_jax.data.preparing import describe_time

    report = cut(
        args.source,
        args.out,
        target_seconds=args.target_seconds,
        channel=args.channel,
        workers=args.workers,
    )
    print(
        f"{args.out}: {report.pieces:,} pieces, {describe_time(report.seconds_kept)}, "
        f"{report.seconds_kept / report.seconds_read:.0%} of the audio; the rest is pauses\n"
        f"recordings: {report.recordings:,} ({report.recordings - report.detected:,} by their "
        f"JSON, {report.detected:,} by energy; {report.already_done:,} were already done)\n"
        f"left out: {len(report.left_out) or 'none'}"
    )
