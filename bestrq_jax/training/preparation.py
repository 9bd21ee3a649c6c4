"""A run that trains no weights, such as a tokenizer's."""

from bestrq_jax.console import say
from bestrq_jax.data.origin import file_digest, split_sources
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.protocol import Preparation
from bestrq_jax.training import lineage
from bestrq_jax.training.config import Request
from bestrq_jax.training.run import Run


def prepare_run(request: Request, run: Run, stage: Preparation, command: str) -> None:
    """The config is written last, so a run that has one is whole."""
    config = request.config
    if config.init_from:
        raise UserError(f"{request.name} has no weights to take from init_from. Drop it.")
    paths = split_sources(config.data.train)
    sources = [file_digest(path) if path.is_file() else str(path) for path in paths]
    if run.meta_file.exists() and run.config_file.exists():
        lineage.refuse_changes(run, config)
        if list(run.meta().get("sources", ())) != sources:
            raise UserError(
                f"{run.path} was made from other text than {config.data.train} holds now. Use"
                " another --workdir."
            )
        say(f"{run.path} is finished.")
        return
    run.claim(config=request.name, presets=request.presets, command=command, sources=sources)
    lines = stage.write(run.assets)
    run.write_config(config)
    say("\n".join([f"run:      {run.path}", *lines, f"Finished. {stage.use}={run.path}"]))
