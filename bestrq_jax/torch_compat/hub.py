"""A model on Hugging Face, as a folder to import."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat import hyperparams

PREFIX = "hf://"
ANY_MODEL = ("*.ckpt", "label_encoder.txt")

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OWNER = "speechbrain"


def folder_of(source: str | os.PathLike[str], files: Sequence[str]) -> Path:
    """`source` itself, unless it is a name. Then only `files` and the YAML are fetched.

    A mistyped path looks like a name, so all but SpeechBrain's own need the prefix.
    """
    text = os.fspath(source)
    name = text.removeprefix(PREFIX)
    is_speechbrains = name.startswith(f"{_OWNER}/") and not Path(_OWNER).exists()
    if name != text or (is_speechbrains and _NAME.fullmatch(name)):
        return _fetch(name, [*files, hyperparams.FILE])
    if _NAME.fullmatch(name) and not Path(name).exists():
        raise UserError(
            f"{name} is not a folder. For a model on Hugging Face, give {PREFIX}{name}."
        )
    return Path(source)


def _fetch(name: str, files: list[str]) -> Path:
    if not _NAME.fullmatch(name):
        raise UserError(f"{PREFIX}{name} is not a model's name. Write it as {PREFIX}OWNER/MODEL.")
    try:
        import huggingface_hub
    except ImportError:
        raise UserError(f"fetching {name} needs `pip install huggingface_hub`.") from None
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"could not fetch {name} from Hugging Face: {reason}\n"
            "Check the name and the connection, or download its files and give their folder."
        ) from None
