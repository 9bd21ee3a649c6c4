"""Arguments that several commands share."""

import argparse


def add_run_arguments(parser: argparse.ArgumentParser, *, computes: bool = True) -> None:
    parser.add_argument("run_path", metavar="RUN", help="a run's directory")
    parser.add_argument("--step", type=int, help="the checkpoint to use; default: the best")
    parser.add_argument(
        "--trust-code", action="store_true", help="let a run import a task that is not built in"
    )
    if computes:
        parser.add_argument(
            "--precision",
            choices=("auto", "fp32", "bf16", "fp16"),
            default="auto",
            help="auto: fp32 on a CPU, bf16 from Ampere on, fp16 on older GPUs",
        )
