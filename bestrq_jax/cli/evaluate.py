"""`bestrq evaluate`."""

import argparse
import json
from pathlib import Path

from bestrq_jax.cli import options
from bestrq_jax.cli.runtime import prepare_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    parser.add_argument(
        "data",
        metavar="DATA",
        help="folders or manifests, separated by commas; or a list of trials",
    )
    parser.add_argument(
        "--trials", metavar="FILE", help="pairs of DATA's utterances, for a speaker model's EER"
    )
    parser.add_argument("--root", help="what $data_root means; default: the manifest's folder")
    parser.add_argument(
        "--details",
        metavar="FILE",
        help="for each utterance's result, such as its aligned errors; default: in RUN/evaluations",
    )
    for name, what in (("noise", "noise"), ("rir", "room responses")):
        parser.add_argument(
            f"--{name}", metavar="DATA", help=f"the {what} for enhancement; default: the run's"
        )
    options.add_decoding_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prepare_process()
    from bestrq_jax.data.trials import holds_trials
    from bestrq_jax.training.metrics_log import without_nan

    if args.trials:
        scores = _on_trials(args, args.trials, args.data)
    elif holds_trials(Path(args.data).expanduser()):
        scores = _on_trials(args, args.data, None)
    else:
        scores = _on_utterances(args)
    print(json.dumps(without_nan(scores)))


def _on_utterances(args: argparse.Namespace) -> dict[str, float]:
    from bestrq_jax.inference.evaluation import evaluate

    return evaluate(
        args.run_path,
        args.data,
        root=args.root,
        step=args.step,
        precision=args.precision,
        trust_code=args.trust_code,
        decode=options.decoding_settings(args),
        sounds={"noise": args.noise, "rir": args.rir},
        details=args.details,
    )


def _on_trials(args: argparse.Namespace, trials: str, data: str | None) -> dict[str, float]:
    from bestrq_jax.inference.trials import evaluate_trials

    with options.loaded(args, "verify", "speaker_id") as model:
        return evaluate_trials(model, trials, data, root=args.root, details=args.details)
