"""Starting, resuming or joining a search."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from bestrq_jax.console import say
from bestrq_jax.data.origin import split_sources
from bestrq_jax.errors import UserError
from bestrq_jax.search.folder import Folder
from bestrq_jax.search.processes import in_process
from bestrq_jax.search.results import Results, count, values_of
from bestrq_jax.search.space import Space, describe, read_space, size
from bestrq_jax.search.survey import survey
from bestrq_jax.search.worker import Worker
from bestrq_jax.training import task_code
from bestrq_jax.training.config import Request, flatten
from bestrq_jax.training.run import Run
from bestrq_jax.training.signals import StopRequest

_SOURCES = ("data.train", "data.valid", "data.test", "data.noise", "data.rir")
_PATHS = ("data.root", "init_from", "tokenizer", "lm", "decode.ngram")
# These suit a worker's machine, and leave what is learned as it is.
_MAY_DIFFER = (
    *("train.seconds_per_device", "train.shard", "train.remat", "train.log_every"),
    *("train.checkpoint_every", "train.checkpoint_minutes"),
)


def search(
    request: Request,
    spec: str,
    workdir: Path,
    *,
    trials: int,
    spaces: Sequence[str],
    prune: bool,
    prepare: Callable[..., None],
    stop: StopRequest,
) -> dict[str, Any] | None:
    """What `best.json` holds, or None while the first trials are with other workers.

    `spec` names the request's config in the command that trains the winner.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, folder = read_space(request, spaces), Folder(workdir)
    paths = _absolute_paths(request)
    # Unlike an override, this implies no other value.
    request.config.update_from_flattened_dict(paths)
    overrides = {key: paths.get(key, value) for key, value in request.overrides.items()}
    file = task_code.file_of(request.config.task)
    source = task_code.read_source(file) if file else None
    ending = in_process(partial(survey, request, space, Run(workdir).assets), None, stop)
    if ending.kind != "done":
        raise UserError(ending.result)
    best_by, controls = ending.result
    results = Results(best_by, folder, spec, overrides)
    with Run(workdir).explaining_full_disk(), folder.joined(_settings(request, space), source):
        if file:
            # So that an edit during the search reaches no trial.
            request.config.task = task_code.in_file(request.config.task, folder.task_file)
        trials = _announce(results, space, trials)
        stop.defer()
        try:
            Worker(request, space, folder, results, controls, prune, prepare, stop).work(trials)
        except UserError as error:
            raise UserError(str(error).replace(str(folder.task_file), str(file))) from None
        return _conclude(results)


def _absolute_paths(request: Request) -> dict[str, str]:
    """Workers, and the winner's command, may start in any directory."""
    values = {key: value for key, value in flatten(request.config).items() if value}
    paths = {key: split_sources(values[key]) for key in _SOURCES if key in values}
    paths |= {key: [Path(values[key]).expanduser()] for key in _PATHS if key in values}
    texts = {key: ",".join(str(path.absolute()) for path in each) for key, each in paths.items()}
    return texts | {key: values[key] for key in request.overrides.keys() & {"task"}}


def _settings(request: Request, space: Space) -> dict[str, Any]:
    """What every trial of a search must have in common."""
    values = flatten(request.config) | {"task": task_code.stable_name(request.config.task)}
    searched = {f"the space of {key}": describe(each) for key, each in space.items()}
    return searched | {k: v for k, v in values.items() if k not in (*space, *_MAY_DIFFER)}


def _announce(results: Results, space: Space, trials: int) -> int:
    """Returns how many trials there can be."""
    if size(space) < trials:
        trials = int(size(space))
        say(f"The space holds only {trials:,} different trials.")
    goal = "lowest" if results.direction == "minimize" else "highest"
    say(f"{trials:,} trials in {results.folder.path}, for the {goal} validation {results.metric}:")
    for key, dimension in space.items():
        say(f"  {key}: {describe(dimension)}")
    return trials


def _conclude(results: Results) -> dict[str, Any] | None:
    with results.folder.study(results.direction) as study:
        trials = study.trials
        best = results.write(trials)
    for trial in trials:
        # A worker may have been killed between recording a trial and tidying it.
        if trial.state.is_finished():
            results.folder.tidy(trial.number)
    counts = count(trials)
    say(f"Trials: {', '.join(f'{n:,} {state}' for state, n in counts.items() if n)}.")
    if counts["running"]:
        say("Other workers have those that are running, and will bring best.json up to date.")
    elif best is None:
        raise UserError(
            f"no trial finished. The last: {trials[-1].user_attrs.get('error', 'pruned')}\n"
            "Raise --trials, or change the space."
        )
    if best:
        winner = f"{best['metric']} {best['value']:.4g}, with {values_of(trials[best['trial']])}"
        say(f"The best is trial {best['trial']}: {winner}. To train it again:")
    return best
