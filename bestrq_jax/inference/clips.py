"""What a user passes as audio (files, folders, manifests, arrays), as clips of known length."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from bestrq_jax.audio.reading import to_model_audio
from bestrq_jax.console import warn
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.data.origin import MANIFEST_SUFFIXES
from bestrq_jax.data.sources import load_source
from bestrq_jax.errors import UserError
from bestrq_jax.inference.names import Named, output_names

Audio = str | os.PathLike[str] | np.ndarray | Iterable[Any]


class Clip(Protocol):
    """Mono audio at 16 kHz. Reading it may raise `BadAudio`."""

    @property
    def samples(self) -> int: ...

    def blocks(self) -> Iterator[np.ndarray]: ...

    def part(self, start: int, stop: int) -> "Clip": ...


@dataclass(frozen=True)
class ArrayClip:
    audio: np.ndarray

    @property
    def samples(self) -> int:
        return len(self.audio)

    def blocks(self) -> Iterator[np.ndarray]:
        yield self.audio

    def part(self, start: int, stop: int) -> Clip:
        return ArrayClip(self.audio[start:stop])


@dataclass(frozen=True)
class FileClip:
    utterance: Utterance
    channel: int | None

    @property
    def samples(self) -> int:
        return self.utterance.samples

    def blocks(self) -> Iterator[np.ndarray]:
        return self.utterance.blocks(self.channel)

    def part(self, start: int, stop: int) -> Clip:
        whole = self.utterance
        to_end = whole.to_end and stop == whole.samples
        part = replace(whole, start=whole.start + start, samples=stop - start, to_end=to_end)
        return FileClip(part, self.channel)


class Inputs(NamedTuple):
    clips: list[Clip]
    names: list[str] | None = None
    """Where results go by name, a bad clip can be left out without shifting the others."""
    left_out: int = 0
    single: bool = False

    def leave_out(self, error: UserError) -> None:
        if self.names is None:
            raise error
        warn(f"left out {error}")

    def arrange(self, results: dict[int, Any]) -> Any:
        """Results by index, in the form of the input: one of them, a list, or a dict by name."""
        if self.names is not None:
            return {self.names[index]: results[index] for index in sorted(results)}
        return results[0] if self.single else [results[index] for index in range(len(self.clips))]


def gather(audio: Audio, *, sample_rate: int, channel: int | None, root: str | None) -> Inputs:
    """Files and arrays keep their order. With any folder or manifest, all clips get names."""
    single = _is_path(audio) or hasattr(audio, "__array__") or not isinstance(audio, Iterable)
    items: list[Any] = [audio] if single else list(audio)  # type: ignore[arg-type]
    if any(_is_path(item) and _is_collection(_path(item)) for item in items):
        return gather_named(items, channel=channel, root=root)
    clips: list[Clip] = [
        FileClip(load_source(_path(item))[0], channel)
        if _is_path(item)
        else ArrayClip(to_model_audio(item, sample_rate, channel=channel))
        for item in items
    ]
    return Inputs(clips, single=single)


def gather_named(
    sources: Audio, *, channel: int | None, root: str | None, warn_renamed: bool = True
) -> Inputs:
    """The clips of files, folders and manifests. What is unusable is named and counted."""
    listed: list[Any] = [sources] if _is_path(sources) else list(sources)  # type: ignore[arg-type]
    paths = list(dict.fromkeys(map(_path, listed)))
    clips: list[Clip] = []
    named, left_out = [], 0
    for path in paths:
        try:
            corpus = load_source(path, root=root)
        except UserError as error:
            if len(paths) == 1:
                raise
            warn(f"left out {error}")
            left_out += 1
            continue
        left_out += len(corpus.left_out)
        for utterance in corpus:
            clips.append(FileClip(utterance, channel))
            named.append(Named(corpus.origins[0], utterance))
    if not clips:
        raise UserError("there is no usable audio. Give audio files, folders or manifests.")
    return Inputs(clips, output_names(named, warn_renamed), left_out)


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_collection(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in MANIFEST_SUFFIXES


def _path(item: Any) -> Path:
    if not _is_path(item):
        raise UserError("an array has no name to go by. Pass arrays to `embed`, without folders.")
    # Path("") is the current folder, which an unset shell variable does not mean.
    if not os.fspath(item):
        raise UserError("the name of an input is empty. Is a shell variable unset?")
    return Path(item).expanduser()
