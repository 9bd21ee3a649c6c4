"""The page as a whole. It has no script, and its policy forbids it to fetch anything."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from bestrq_jax.console import say, warn
from bestrq_jax.data.files import atomic
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.errors import UserError
from bestrq_jax.report import comparison
from bestrq_jax.report.comparison import COLOURS, Logged
from bestrq_jax.report.markup import tag
from bestrq_jax.report.samples import Sample
from bestrq_jax.report.views import view_of
from bestrq_jax.training import task_code
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.run import Run
from bestrq_jax.training.saved import open_saved

_START = b"<!DOCTYPE html>\n<!-- bestrq report -->\n"
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"


def write_report(
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    data: str | None = None,
    examples: bool = True,
    trust_code: bool = False,
) -> None:
    """The examples are of each run's validation data, unless `data` names other."""
    file, folders = (
        Path(out).expanduser(),
        list(dict.fromkeys(Run(p).path.resolve() for p in paths)),
    )
    if len(folders) > len(COLOURS):
        raise UserError(
            f"a report compares up to {len(COLOURS)} runs, and this has {len(folders)}."
        )
    _refuse_loss(file)
    if data:
        load_corpus(data)
    above = os.path.commonpath([folder.parent for folder in folders])
    runs = [
        Logged.of(Run(folder), str(folder.relative_to(above)), colour)
        for folder, colour in zip(folders, COLOURS, strict=False)
    ]
    body = [tag("h1", "Training report"), tag("h2", "Results"), comparison.results(runs)]
    if charts := comparison.curves(runs):
        key = tag("p", *(each.label() for each in runs), "Lines are training, and dots validation.")
        body += [tag("h2", "Curves"), key, tag("div", *charts, class_="row")]
    for each in runs if examples else ():
        if parts := _examples(each, data, trust_code):
            body += [tag("h2", each.label()), *parts]
    if len(runs) > 1:
        body += [tag("h2", "Settings that differ"), comparison.differences(runs)]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", ", ".join(each.name for each in runs)),
        tag("style", (resources.files(__package__) / "style.css").read_text()),
    )
    page = tostring(tag("html", head, tag("body", *body), lang="en"), "utf-8", "html")
    with atomic(file) as partial:
        partial.write_bytes(_START + page)
    say(f"Wrote {file}.")


def _refuse_loss(file: Path) -> None:
    if file.is_file():
        with file.open("rb") as content:
            if content.read(len(_START)) in (_START, b""):
                return
    if os.path.lexists(file):
        raise UserError(f"{file} exists, and is not a report. Choose another --out.")


def _examples(logged: Logged, data: str | None, trust_code: bool) -> list[Element]:
    """A run whose data is gone still has its curves."""
    try:
        if not Checkpoints(logged.run.checkpoints).steps():
            return []
        kind = task_code.task_class(logged.settings["task"], trust_code=trust_code)
        if not (view := view_of(kind)):
            return []
        saved = open_saved(logged.run.path, trust_code=trust_code)
        sample = Sample.draw(saved, data, view.utterances)
        parts = view.show(sample)
    except (UserError, OSError) as error:
        warn(f"no examples of {logged.name}: {error}")
        return [tag("p", f"No examples: {error}", class_="problem")]
    source = f"{len(sample.corpus):,} of the {sample.of:,} utterances in {data or 'validation'}"
    return [tag("p", f"Step {saved.step:,}, on {source}."), tag("div", *parts, class_="row")]
