"""`bestrq new-task`."""

import argparse
import os
import shlex
from importlib import resources
from pathlib import Path

from bestrq_jax.console import say
from bestrq_jax.errors import UserError

# What each kind changes in the config, which is written for the first.
_KINDS = {
    "classification": {},
    "regression": {
        ":Classification": ":Regression",
        '"spk_id"  # The manifest\'s column to learn.': "None  # A manifest's column of numbers.",
    },
    "sequence": {":Classification": ":Labelling", '"spk_id"': '"wrd"'},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="where to write task.py and config.py")
    parser.add_argument(
        "--kind",
        choices=_KINDS,
        default="classification",
        help="a class, a number or a sequence of symbols for each utterance; default: %(default)s",
    )


def run(args: argparse.Namespace) -> None:
    folder, templates = Path(args.folder).expanduser(), resources.files("bestrq_jax.templates")
    if ":" in args.folder:
        raise UserError(f"{folder} has a colon, which --config takes for the start of presets.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    config = (templates / "config.py").read_text()
    for old, new in _KINDS[args.kind].items():
        config = config.replace(old, new)
    files = {"task.py": (templates / f"{args.kind}.py").read_text(), "config.py": config}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already holds {' and '.join(taken)}. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with (folder / name).open("x") as file:
            file.write(text)
    train = f"bestrq train --config {shlex.quote(str(folder / 'config.py'))}"
    say(f"Wrote task.py and config.py in {folder}. To try them, and to train on your own audio:")
    say(f"  {train}\n  {train} --config.data.train=MANIFEST --config.data.label=COLUMN")
