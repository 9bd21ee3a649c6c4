"""A speaker model's equal error rate on a list of trials."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bestrq_jax.audio.reading import AUDIO_SUFFIXES, BadAudio, model_samples, probe
from bestrq_jax.console import say, warn
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.data.trials import Trial, read_trials
from bestrq_jax.errors import UserError
from bestrq_jax.inference.clips import Clip, FileClip, Inputs
from bestrq_jax.inference.speaker import SpeakerClassifier
from bestrq_jax.tasks.speaker_scores import equal_error_rate, unit
from bestrq_jax.training.datasets import check_bad_share
from bestrq_jax.training.run import write_whole

Find = Callable[[str], Utterance | None]
"""Gives None for audio that is bad, and raises `LookupError` for a name that means nothing."""


def evaluate_trials(
    model: SpeakerClassifier,
    path: str | Path,
    data: str | None = None,
    *,
    root: str | None = None,
    details: str | Path | None = None,
) -> dict[str, float]:
    """Trials name utterances of `data` or, without it, files below `root` or beside the list."""
    path, saved = Path(path).expanduser(), model.saved
    trials = read_trials(path)
    if len({trial.same for trial in trials}) < 2:
        raise UserError(f"an EER needs both targets and nontargets, and {path} has one kind only.")
    find = _in_data(data, root) if data else _in_folder(Path(root or path.parent).expanduser())
    named = _look_up(trials, find, path)
    utterances = list(dict.fromkeys(filter(None, named.values())))
    clips: list[Clip] = [FileClip(each, saved.config.data.channel) for each in utterances]
    results = model.outputs(Inputs(clips, [each.id for each in utterances]))
    found = {utterances[index]: unit(outputs.vector) for index, outputs in results}
    vectors = {name: found[each] for name, each in named.items() if each in found}
    bad = len(named) - len(vectors)
    check_bad_share(bad, len(named), saved.config.data.max_bad_share, "utterances")

    scored = [trial for trial in trials if trial.first in vectors and trial.second in vectors]
    if bad:
        warn(f"left out the {len(trials) - len(scored):,} trials that name bad audio.")
    scores = np.array([vectors[trial.first] @ vectors[trial.second] for trial in scored])
    lines = (
        f"{trial.first}\t{trial.second}\t{'target' if trial.same else 'nontarget'}\t{score:.6f}\n"
        for trial, score in zip(scored, scores, strict=True)
    )
    default = saved.run.evaluations / f"{path.stem[:100]}-{saved.step}.txt"
    _write(Path(details or default).expanduser(), "".join(lines))
    rate = equal_error_rate(scores, np.array([trial.same for trial in scored], bool))
    counts = {"trials": len(scored), "utterances": len(found), "bad_rows": bad}
    return rate | counts | {"step": saved.step}


def _write(path: Path, text: str) -> None:
    try:
        write_whole(path, text)
        say(f"Each trial's score is in {path}.")
    except OSError as error:
        warn(f"could not write {path}: {error.strerror}. Give --details another file.")


def _look_up(trials: list[Trial], find: Find, path: Path) -> dict[str, Utterance | None]:
    named: dict[str, Utterance | None] = {}
    for trial in trials:
        for name in (trial.first, trial.second):
            try:
                named[name] = named[name] if name in named else find(name)
            except LookupError as error:
                raise UserError(f"{path}, line {trial.line}: {error}") from None
    return named


def _in_folder(folder: Path) -> Find:
    def find(name: str) -> Utterance | None:
        path = folder / name.replace("\\", "/")
        if not path.is_file():
            raise LookupError(
                f"there is no file {path}. Give the audio's folder or manifest as DATA, and this"
                " list as --trials."
            )
        try:
            return Utterance(name, path, model_samples(*probe(path)[:2]))
        except BadAudio as error:
            warn(f"left out {error}")
            return None

    return find


def _in_data(data: str, root: str | None) -> Find:
    """By ID, then by path. VoxCeleb's lists call its .m4a files .wav, and Kaldi's write - for /."""
    corpus = load_corpus(data, root=root)
    by_id: dict[str, list[Utterance | None]] = {}
    by_path: dict[str, list[Utterance | None]] = {}

    def add_path(path: Path, utterance: Utterance | None) -> None:
        parts = path.with_suffix("").parts
        for key in {"-".join(parts[-depth:]) for depth in range(1, len(parts) + 1)}:
            by_path.setdefault(key, []).append(utterance)

    for utterance in corpus:
        by_id.setdefault(utterance.id, []).append(utterance)
        add_path(utterance.path, utterance)
    for path, _ in corpus.left_out:
        add_path(path, None)

    def find(name: str) -> Utterance | None:
        path = Path(name.replace("\\", "/"))
        path = path.with_suffix("") if path.suffix.lower() in AUDIO_SUFFIXES else path
        found = by_id.get(name) or by_path.get("-".join(path.parts), [])
        if len(found) != 1:
            raise LookupError(
                f'"{name}" names {len(found) or "no"} utterances of {data}. Give an ID, or enough'
                " of a path to name one."
            )
        return found[0]

    return find
