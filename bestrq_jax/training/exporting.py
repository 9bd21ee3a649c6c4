"""Writing a run's weights as the files that SpeechBrain and PyTorch load."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

from bestrq_jax.console import say
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat import files, hyperparams
from bestrq_jax.torch_compat.converter import Export
from bestrq_jax.training.saved import open_saved

_SUFFIXES = (files.CKPT, files.SAFETENSORS)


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
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder as --out.")
    saved = open_saved(run, step=step, precision="fp32", trust_code=trust_code)
    converter = saved.task.converter
    unbuildable = converter.unbuildable(saved.config) if converter else []
    if unbuildable and files.CKPT in suffixes:
        raise UserError(
            f"{saved.run.path} has {' and '.join(unbuildable)}, which SpeechBrain's recipe cannot"
            " build. Pass --format safetensors for the arrays under their own names."
        )
    if converter and not unbuildable:
        export = converter.export(saved.config, saved.weights, saved.run.assets)
    else:
        export = Export.of_weights(saved.weights)
    stale = [stem + suffix for suffix in _SUFFIXES for stem in export.states]
    stale += [*export.files, hyperparams.FILE]
    taken = [name for name in stale if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise UserError(
            f"{folder} already holds {', '.join(taken)}.\n"
            "Choose another --out, or pass --overwrite to give those files up."
        )
    # No file takes its name until all are whole.
    with ExitStack() as stack:
        for name, content in _contents(export, suffixes):
            try:
                stack.enter_context(atomic(folder / name)).write_bytes(content)
            except OSError as error:
                raise UserError(f"could not write {folder / name}: {error.strerror}.") from error
            stale.remove(name)
    # An earlier export's other format would hold other weights.
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    say(
        "\n".join([f"Exported step {saved.step:,} of {saved.run.path} to {folder}.", *export.notes])
    )


def _contents(
    export: Export, suffixes: Collection[str]
) -> Iterator[tuple[str, bytes | memoryview]]:
    """Each file's name and bytes, one at a time, since a model's are large."""
    for suffix in suffixes:
        for stem, state in export.states.items():
            yield stem + suffix, files.encode(state, suffix)
    yield from export.files.items()
    if export.hyperparams:
        loading = hyperparams.pretrainer(export.loadables) if files.CKPT in suffixes else ""
        yield hyperparams.FILE, (export.hyperparams + loading).encode()
