"""Arguments that several commands share."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bestrq_jax.cli.runtime import prepare_process
from bestrq_jax.errors import UserError

# By key in a config's `decode`.
_DECODING = {
    "beam": (int, "N", "the hypotheses that the search keeps; 1 is greedy"),
    "ngram": (str, "FILE", "an ARPA model of words, for CTC"),
    "lm": (str, "RUN", "another language model, for an attention decoder"),
    "lm_weight": (float, "W", "the weight of the language model"),
    "word_bonus": (float, "W", "added for each word, with --ngram"),
    "ctc_weight": (float, "W", "the share of CTC's prefix scores beside an attention decoder's"),
    "coverage_weight": (float, "W", "the penalty for attending to frames again"),
    "temperature": (float, "T", "divides the decoder's logits"),
    "lm_temperature": (float, "T", "divides the language model's logits"),
    "end_threshold": (float, "X", "an end needs a log-probability above X times the best; 0: off"),
    "max_shift": (int, "FRAMES", "how far the attention's peak may move in a step; 0: any"),
}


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


def add_audio_arguments(parser: argparse.ArgumentParser, channels: str = "their average") -> None:
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders or manifests")
    parser.add_argument("--channel", type=int, metavar="N", help=f"from 0; default: {channels}")
    parser.add_argument("--root", help="what $data_root means; default: the manifest's folder")
    parser.add_argument(
        "--batch-seconds", type=float, metavar="S", help="audio in one call; it decides memory only"
    )


def add_chunk_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chunk-size", type=int, metavar="FRAMES", help="encode in chunks; default: full context"
    )
    parser.add_argument(
        "--left-chunks", type=int, metavar="N", help="earlier chunks in view; default: all"
    )


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding", "By default, the run's own settings.")
    for name, (kind, metavar, about) in _DECODING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=about)


def decoding_settings(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, _DECODING)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


@contextmanager
def loaded(args: argparse.Namespace, method: str, config: str) -> Iterator[Any]:
    """The model that `add_run_arguments` names, if it has `method` as the runs of `config` do."""
    prepare_process()
    from bestrq_jax.inference.loading import load
    from bestrq_jax.training.compilation_cache import mending_cache

    with mending_cache():
        model = load(
            args.run_path, step=args.step, precision=args.precision, trust_code=args.trust_code
        )
        model.require(method, config)
        yield model


def conclude(out: str, written: Any, verb: str) -> None:
    """Says what a command has `Written`."""
    from bestrq_jax.data.preparing import describe_time

    count = len(written.files)
    print(f"{out}: {count:,} file{'s' * (count != 1)}, {describe_time(written.seconds)}")
    refuse_partial(count, written.left_out, verb)


def refuse_partial(done: int, left_out: int, verb: str) -> None:
    """Makes the exit status say that some inputs have no result."""
    if left_out:
        raise UserError(
            f"{left_out:,} of {done + left_out:,} inputs could not be {verb}; the warnings say why."
        )
