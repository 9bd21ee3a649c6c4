"""Starting or resuming a run: everything around the loop."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax import console
from bestrq_jax.data.files import atomic
from bestrq_jax.data.loader import Loader
from bestrq_jax.data.plan import Plan
from bestrq_jax.errors import UserError
from bestrq_jax.models.weights import Weights, weights_of
from bestrq_jax.tasks.protocol import Task
from bestrq_jax.training import cluster, datasets, lineage, task_code
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.compilation_cache import mending_cache
from bestrq_jax.training.config import Request, flatten
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.evaluation import Evaluation
from bestrq_jax.training.loop import Loop, last_step
from bestrq_jax.training.memory import fit_seconds, layout_of
from bestrq_jax.training.metrics_log import MetricsLog, read_metrics
from bestrq_jax.training.optimiser import OptimiserState
from bestrq_jax.training.other_runs import open_other
from bestrq_jax.training.preparation import prepare_run
from bestrq_jax.training.profiling import tracing
from bestrq_jax.training.run import Run
from bestrq_jax.training.signals import StopRequest
from bestrq_jax.training.steps import Steps
from bestrq_jax.training.summary import announce, describe_data, describe_plan
from bestrq_jax.training.units import units_of


def train(
    request: Request,
    workdir: Path,
    *,
    command: str = "",
    stop: StopRequest | None = None,
    review: Callable[[], None] | None = None,
    profile: bool = False,
) -> bool:
    """Returns whether the run is finished; if not, it was stopped and has been saved.

    A search's trial has a `review` for the loop to call, and never looks at the test data.
    """
    run, config = Run(workdir), request.config
    datasets.make_absolute(config)
    _refuse_disagreement(run, config)
    lock = run.locked() if cluster.is_leader() else nullcontext()
    own_lines = task_code.own_lines(task_code.file_of(config.task))
    with own_lines, run.explaining_full_disk(), lock, mending_cache():
        if stage := task_code.preparation_class(config.task):
            cluster.from_leader("made", lambda: prepare_run(request, run, stage(config), command))
            return True
        # JAX starts in all processes together, so before the leader computes anything alone.
        task, devices = _build(request, run), Devices()
        if config.get("lm") and not cluster.from_leader(
            "saved", Checkpoints(run.checkpoints).steps
        ):
            task.borrow(open_other)
        # One process's word, since a network file system can show the others an old listing.
        newest = cluster.from_leader("newest", lambda: _establish(request, run, task, command))
        if not run.meta_file.exists():
            raise UserError(f"this host cannot see {run.path}. Use a --workdir that all share.")
        steps = Steps(task, config, devices)
        saved = newest and Progress(*newest)
        return _carry_on(run, config, steps, saved, stop or StopRequest(), review, profile)


def _carry_on(
    run: Run,
    config: ConfigDict,
    steps: Steps,
    saved: Progress | None,
    stop: StopRequest,
    review: Callable[[], None] | None,
    profile: bool,
) -> bool:
    corpora, progress = datasets.reopen(run, config), saved or Progress()
    if review:
        corpora.pop("test", None)
    plan = datasets.training_plan(corpora["train"], config)
    end = last_step(progress, plan, config)
    untested = "test" in corpora and not cluster.from_leader("tested", lambda: _is_tested(run))
    if progress.step >= end and not untested:
        limit = "train.steps" if progress.step >= config.train.steps else "train.epochs"
        announce(f"{run.path} is finished, at step {progress.step:,}. To go on, raise {limit}.")
        return True

    describe_data(run, steps, corpora)
    for note in steps.task.use(corpora):
        announce(note)
    validate = Evaluation(corpora["valid"], steps, config)
    test = Evaluation(corpora["test"], steps, config, final=True) if "test" in corpora else None
    plans: list[Plan] = [plan, validate.plan, *([test.plan] if test else [])]
    # Collectives and Orbax have time limits, so the processes go into each together.
    cluster.meet("planned")
    config.train.seconds_per_device = fit_seconds(steps, plans, config.train.seconds_per_device)
    layout = layout_of(plan, config.train.seconds_per_device, steps.devices)
    describe_plan(plan, layout, progress, end, units_of(config))
    cluster.meet("compiled")
    weights, state = _starting_point(run, config, steps, saved)
    log = None
    if cluster.is_leader():
        config.train.precision = steps.precision
        run.write_config(config)
        log = MetricsLog(run, progress.step)

    checkpoints = Checkpoints(run.checkpoints)
    loader = Loader(corpora["train"], plan, steps.task, layout, steps.devices.place)
    loop = Loop(
        config, steps, plan, loader, validate, checkpoints, log, stop, weights, state, progress
    )
    loop.review = review
    del weights, state
    cluster.meet("ready")
    stop.defer()
    silent = nullcontext(lambda amount=1, note="": None)
    with (
        console.progress("training", end, progress.step) if log else silent as shown,
        tracing(run.profile, shown, end - progress.step) if profile else nullcontext(shown) as told,
    ):
        loop.run(told)
    step = loop.progress.step
    del loop
    if step < end:
        announce(f"Stopped at step {step:,}. Run the same command to resume.")
        return False
    best = cluster.from_leader("best", checkpoints.choose)
    if test:
        result = test(checkpoints.load(best, model=steps.abstract_weights)["model"])
        if log:
            result.write_details(steps.task, run.evaluations / "test.txt")
            log.write(step, "test", result.scores)
    announce(f"Finished at step {step:,}. The best checkpoint in {run.path} is step {best:,}.")
    return True


def _refuse_disagreement(run: Run, config: ConfigDict) -> None:
    """Processes with different settings would hang, or silently train different weights."""
    own = {key: repr(value) for key, value in flatten(config).items()}
    # A host may keep the data elsewhere. The frozen list says whether it is the same.
    for key in datasets.SOURCE_KEYS:
        own[f"data.{key}"] = "set" if config.data[key] else "unset"
    own |= {"--workdir": str(run.path), "data.root": "anywhere"}
    if file := task_code.file_of(config.task):
        checksum = zlib.crc32(task_code.read_source(file))
        own["task"] = f"{task_code.stable_name(config.task)} with the checksum {checksum}"
    for key, value in cluster.from_leader("settings", lambda: own).items():
        if own.get(key) != value:
            raise UserError(
                f"{key} is {own.get(key)} here, but {value} in process 0. Start every process with"
                " the same command."
            )


def _is_tested(run: Run) -> bool:
    return any(line["split"] == "test" for line in read_metrics(run))


def _build(request: Request, run: Run) -> Task:
    """The task, with the sizes of any weights that the run took over."""
    config = request.config
    kind = task_code.task_class(config.task, trust_code=True)
    if Checkpoints(run.checkpoints).steps():
        if not lineage.same_task(run.config(), config):
            lineage.refuse_changes(run, config)
        lineage.refuse_other_code(run, config, kind)
        # The run that the weights first came from may be gone by now.
        if config.init_from or run.meta().get("imported"):
            lineage.inherit(request, kind, run)
    elif config.init_from:
        lineage.inherit(request, kind, Run(config.init_from))
    return kind(config, run.assets)


def _establish(request: Request, run: Run, task: Task, command: str) -> Progress | None:
    """Checks a run that has begun against the request, or else begins it.

    Returns the progress of its newest intact checkpoint.
    """
    config, checkpoints = request.config, Checkpoints(run.checkpoints)
    source = task_code.source_of(type(task))
    # Until there is a checkpoint, an edited task starts again, as after mending a mistake in it.
    edited = source is not None and not task_code.same_code(source, run.task_file)
    begun = checkpoints.steps() or (read_metrics(run) and not edited)
    has_work = run.meta_file.exists() and bool(begun)
    if has_work and run.config().data.train:
        lineage.refuse_changes(run, config)
    else:
        # An imported run has weights, but no data yet.
        imported = run.meta().get("imported") if has_work else None
        if imported and not (task.converter and task.converter.resumable):
            raise UserError(
                f"{run.path} is an imported model. To train on from it, give another --workdir"
                f" and --config.init_from={run.path}."
            )
        run.claim(config=request.name, presets=request.presets, command=command, imported=imported)
        if source is not None:
            run.metrics_file.unlink(missing_ok=True)
            with atomic(run.task_file) as partial:
                partial.write_bytes(source)
        datasets.freeze(run, config, task, None if imported else lineage.parent_assets(config))
    checkpoints.recover()
    saved = checkpoints.steps()
    return checkpoints.progress(saved[-1]) if saved else None


def _starting_point(
    run: Run, config: ConfigDict, steps: Steps, progress: Progress | None
) -> tuple[Weights, OptimiserState]:
    if progress is not None:
        items = Checkpoints(run.checkpoints).load(
            progress.step, model=steps.abstract_weights, optimiser=steps.abstract_state
        )
        weights, state = items["model"], items["optimiser"]
    elif config.init_from:
        weights, state = lineage.inherited_weights(config, steps), steps.initial_state()
    else:
        weights, state = steps.initial_weights(np.uint32(config.seed)), steps.initial_state()
    model = steps.skeleton.bind(weights)
    steps.task.start(model)
    return steps.put(weights_of(model)), state
