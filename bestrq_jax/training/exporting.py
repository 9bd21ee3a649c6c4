"""Writing a run's weights as the files that SpeechBrain and PyTorch load."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

from bestrq_jax.console import say, warn
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat import files, hyperparams, normaliser
from bestrq_jax.torch_compat.bestrq import TABLE
from bestrq_jax.torch_compat.table import by_file
from bestrq_jax.training.saved import Saved, open_saved

IMPORTED_BUFFERS = "imported_buffers.safetensors"
"""In an imported run's assets: what its weights do not hold to the last bit."""

_SUFFIXES = (files.CKPT, files.SAFETENSORS)
_STEMS = ("model", "linear", "quantizer", normaliser.PRETRAINING_FILE, normaliser.FINE_TUNING_FILE)
_NAMES = (*(stem + suffix for suffix in _SUFFIXES for stem in _STEMS), hyperparams.FILE)


def export_run(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    suffixes: Collection[str] = _SUFFIXES,
    overwrite: bool = False,
    trust_code: bool = False,
) -> None:
    """Exports the best checkpoint, unless `step` names another."""
    folder = Path(out).expanduser()
    _refuse_to_replace(folder, overwrite)
    saved = open_saved(run, step=step, precision="fp32", trust_code=trust_code)
    stale = set(_NAMES)
    # No file takes its name until all are whole.
    with ExitStack() as stack:
        for name, content in _contents(saved, suffixes):
            try:
                stack.enter_context(atomic(folder / name)).write_bytes(content)
            except OSError as error:
                raise UserError(f"could not write {folder / name}: {error.strerror}.") from error
            stale.remove(name)
    # An earlier export's other format would hold other weights.
    for name in stale:
        (folder / name).unlink(missing_ok=True)

    encoder = saved.model().encoder
    say(f"Exported step {saved.step:,} of {saved.run.path} to {folder}.")
    say("\n".join(hyperparams.describe_features(encoder.filterbank, encoder.normaliser.fixed)))
    if not encoder.normaliser.frames[...]:
        warn("this run has no corpus statistics yet, so only norm_type: sentence normalises.")


def _refuse_to_replace(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder as --out.")
    taken = [name for name in _NAMES if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise UserError(
            f"{folder} already holds {', '.join(taken)}.\n"
            "Choose another --out, or pass --overwrite to give those files up."
        )


def _contents(saved: Saved, suffixes: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Each file's name and bytes, one at a time, since a model's are large."""
    kept = saved.run.assets / IMPORTED_BUFFERS
    imported = files.read(kept) if kept.exists() else {}
    count = imported.pop(normaliser.COUNT, None)
    states = by_file(TABLE.to_torch(saved.weights) | imported)
    encoder = saved.model().encoder
    states |= normaliser.states(
        states[normaliser.PRETRAINING_FILE], fixed=encoder.normaliser.fixed, imported_count=count
    )
    for suffix in suffixes:
        for stem in _STEMS:
            yield stem + suffix, files.encode(states[stem], suffix)
    loadable = files.CKPT in suffixes
    text = hyperparams.render(saved.config.model.to_dict(), encoder.filterbank, pretrainer=loadable)
    yield hyperparams.FILE, text.encode()
