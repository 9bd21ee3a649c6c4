"""The `bestrq` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args)`. It imports what is
heavy inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import NoReturn

from bestrq_jax.console import say
from bestrq_jax.errors import UserError

# Name: (module, summary).
COMMANDS = {
    "train": ("train", "Train a model, or resume a run"),
    "evaluate": ("evaluate", "Print a run's metrics on any data"),
    "embed": ("embed", "Write encoder frames or speaker vectors for audio files"),
    "transcribe": ("transcribe", "Print the words in audio files, or in live audio"),
    "classify": ("classify", "Print the speaker, or another label, of audio files"),
    "verify": ("verify", "Say whether two recordings are of one speaker"),
    "enhance": ("enhance", "Take the noise out of audio files"),
    "probe": ("probe", "Measure what a frozen encoder knows, beside two baselines"),
    "report": ("report", "Compare runs in one self-contained page"),
    "search": ("search", "Search for good hyperparameters"),
    "new-task": ("new_task", "Write a task of your own, to edit"),
    "export": ("export", "Write a run's weights for PyTorch and SpeechBrain"),
    "import": ("import_", "Make a run from a SpeechBrain checkpoint"),
    "prepare": ("prepare", "Scan audio into a manifest"),
    "cut": ("cut", "Cut long recordings at pauses"),
    "download": ("download", "Fetch, verify and unpack a public corpus"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _refuse_empty(words: Sequence[str]) -> None:
    """As a path, an empty word would be the current folder."""
    for before, word in pairwise(words):
        name, equals, value = word.partition("=")
        if word.strip() and not (name.startswith("--") and equals and not value.strip()):
            continue
        follows_option = before.startswith("--") and "=" not in before
        name = name.strip() or (before if follows_option else "an argument")
        raise UserError(f"{name} is empty. Is a shell variable unset?")


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="bestrq", description="Pretrain a speech encoder and put it to work.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, rest = parser.parse_known_args(words)
    # A command that declares `overrides` takes `--config.KEY=VALUE`, which argparse cannot list.
    if "overrides" in args:
        args.overrides = rest
    elif rest:
        commands.choices[args.command].error(f"unrecognised arguments: {' '.join(rest)}")
    args.words = words
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(words := list(sys.argv[1:] if argv is None else argv))
    try:
        _refuse_empty(words)
        args.run(args)
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
