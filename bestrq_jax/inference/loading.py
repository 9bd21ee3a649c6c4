"""`load`, which gives a run the methods of its task."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.errors import UserError
from bestrq_jax.inference.clips import Inputs
from bestrq_jax.training.devices import DTYPES
from bestrq_jax.training.saved import Saved, open_saved


class Written(NamedTuple):
    files: list[Path]
    seconds: float
    left_out: int


class Loaded:
    """A trained model, whose Flax module is `saved.model()`.

    A method takes its input with `gather`, hands its compiled function to `run_batches`, and
    returns through `Inputs.arrange`.
    """

    def __init__(self, saved: Saved) -> None:
        self.saved = saved

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {self.saved.run.path} at step {self.saved.step:,}>"

    def require(self, method: str, config: str) -> None:
        """Refuses a run that lacks `method`, as those of `config` have it."""
        if not hasattr(self, method):
            run = self.saved.run
            raise UserError(
                f"{run.path} is a run of {run.meta()['config']}, which cannot {method}. Give a run"
                f" of configs/{config}.py."
            )


def load(
    run: str | os.PathLike[str],
    *,
    step: int | None = None,
    precision: str = "auto",
    trust_code: bool = False,
) -> Any:
    """A run's best checkpoint, or the one of `step`, on the first device."""
    if precision not in ("auto", *DTYPES):
        raise UserError(f"precision is {precision!r}. Give auto, {', '.join(DTYPES)}.")
    saved = open_saved(run, step=step, precision=precision, trust_code=trust_code)
    return pkgutil.resolve_name(saved.task.interface)(saved)


def output_folder(out: str | os.PathLike[str]) -> Path:
    if not os.fspath(out):
        raise UserError("the output folder's name is empty. Is a shell variable unset?")
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the outputs.")
    return folder


def write_each(
    inputs: Inputs,
    paths: Sequence[Path],
    results: Iterable[tuple[int, Any]],
    write: Callable[[int, Any], None],
) -> Written:
    """Has `write` put each clip's result at its path, and leaves out those that cannot be read."""
    done = []
    for index, result in results:
        try:
            write(index, result)
            done.append(index)
        except BadAudio as error:
            inputs.leave_out(error)
        except OSError as error:
            raise UserError(
                f"cannot write {paths[index]}: {error.strerror or error}. The {len(done):,} files"
                " before it are whole."
            ) from error
    return Written(
        [paths[index] for index in sorted(done)],
        sum(inputs.clips[index].samples for index in done) / SAMPLE_RATE,
        inputs.left_out + len(inputs.clips) - len(done),
    )
