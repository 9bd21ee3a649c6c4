"""What a loaded enhancement model can do."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio
from bestrq_jax.audio.writing import write_wav
from bestrq_jax.console import warn
from bestrq_jax.data.files import atomic
from bestrq_jax.errors import UserError
from bestrq_jax.inference.batching import batch_size
from bestrq_jax.inference.clips import ArrayClip, Audio, FileClip, Inputs, gather, gather_named
from bestrq_jax.inference.enhancing import Blocks, Enhancing
from bestrq_jax.inference.loading import Loaded, Written, output_folder, write_each
from bestrq_jax.inference.recordings import Recording, has_channels_first, of_array, of_file
from bestrq_jax.models.primitives import jit
from bestrq_jax.models.weights import Weights
from bestrq_jax.training.saved import Saved

# More than an encoder takes, since an LSTM reads all its weights for each frame of a batch.
_CPU_BATCH_SECONDS = 164.0


class SpeechEnhancer(Loaded):
    def __init__(self, saved: Saved) -> None:
        super().__init__(saved)

        def enhance(weights: Weights, audio: Array, samples: Array) -> tuple[Array, Array]:
            enhanced = saved.skeleton.bind(weights).enhance(audio, samples)
            return enhanced.audio, enhanced.top_gain

        self._compute, self._hop = partial(jit(enhance), saved.weights), saved.model().stft.hop

    def enhance(
        self,
        audio: Audio,
        sample_rate: int = SAMPLE_RATE,
        *,
        channel: int | None = None,
        root: str | None = None,
        batch_seconds: float | None = None,
    ) -> Any:
        """Float32 audio of the input's rate and shape. A file's channels are the last axis.

        A file or an array gives one array, and a list of them a list. Folders and manifests give
        a dict by name, without the files that are bad. `sample_rate` is that of the arrays.
        """
        enhancing = self._enhancing(batch_seconds)
        given: Any = list(audio) if isinstance(audio, Iterator) else audio
        inputs = gather(given, sample_rate=sample_rate, channel=channel, root=root)
        items = [] if inputs.names else [given] if inputs.single else list(given)
        arrays = {i: item for i, item in enumerate(items) if isinstance(inputs.clips[i], ArrayClip)}
        recordings = {i: of_array(array, sample_rate).only(channel) for i, array in arrays.items()}
        results = {}
        for index, blocks in enhancing(recordings | _files(inputs, channel)):
            try:
                result = np.concatenate(list(blocks))
            except BadAudio as error:
                inputs.leave_out(error)
                continue
            if index in arrays and channel is None and np.ndim(arrays[index]) == 2:
                results[index] = result.T if has_channels_first(arrays[index]) else result
            else:
                results[index] = result[:, 0] if result.shape[1] == 1 else result
        return inputs.arrange(results)

    def enhance_to_folder(
        self,
        audio: Audio,
        out: str | os.PathLike[str],
        *,
        channel: int | None = None,
        root: str | None = None,
        batch_seconds: float | None = None,
        pcm16: bool = False,
        overwrite: bool = False,
    ) -> Written:
        """`enhance` of files, folders and manifests into `.wav` files, in bounded memory."""
        enhancing, folder = self._enhancing(batch_seconds), output_folder(out)
        given: Any = [audio] if isinstance(audio, str | os.PathLike) else list(audio)
        inputs = gather_named(given, channel=channel, root=root)
        assert inputs.names is not None
        paths = [folder / f"{name}.wav" for name in inputs.names]
        sources = [Path(source).expanduser() for source in given]
        sources += [clip.utterance.path for clip in inputs.clips if isinstance(clip, FileClip)]
        _refuse_losses(paths, sources, overwrite)
        recordings = _files(inputs, channel)

        def write(index: int, blocks: Any) -> None:
            path, header = paths[index], recordings[index].header
            with atomic(path) as unfinished:
                write_wav(unfinished, _watched(blocks, path, pcm16), header, pcm16=pcm16)

        return write_each(inputs, paths, enhancing(recordings), write)

    def _enhancing(self, batch_seconds: float | None) -> Enhancing:
        return Enhancing(self._compute, self._hop, batch_size(batch_seconds, _CPU_BATCH_SECONDS))


def _files(inputs: Inputs, channel: int | None) -> dict[int, Recording]:
    recordings = {}
    for index, clip in enumerate(inputs.clips):
        if isinstance(clip, FileClip):
            try:
                recordings[index] = of_file(clip.utterance).only(channel)
            except BadAudio as error:
                inputs.leave_out(error)
    return recordings


def _refuse_losses(paths: Sequence[Path], sources: Iterable[Path], overwrite: bool) -> None:
    """`sources` are the files and folders that the audio is read from."""
    if not (taken := [path for path in paths if os.path.lexists(path)]):
        return
    read = set(map(_identity, sources)) - {None}
    for path in taken:
        # A file in an input folder is an input, even if it was left out.
        if not read.isdisjoint(map(_identity, [path, *path.resolve().parents])):
            raise UserError(f"{path} is an input, which is never replaced. Choose another --out.")
    if not overwrite:
        more = f", like {len(taken) - 1:,} more of the outputs" * (len(taken) > 1)
        raise UserError(
            f"{taken[0]} already exists{more}. Choose another --out, or pass --overwrite."
        )


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of a file."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def _watched(blocks: Blocks, path: Path, pcm16: bool) -> Blocks:
    """Passes the blocks on, and then says if they went beyond full scale."""
    peak = 0.0
    for block in blocks:
        peak = max(peak, block.max(), -block.min())
        yield block
    # Rounding alone takes a full-scale input a little further.
    if peak > 1 + 2**-15:
        fate = (
            "was clipped; drop --pcm16 to keep it" if pcm16 else "is whole, but a player may clip"
        )
        warn(f"{path} peaks {20 * np.log10(peak):.2g} dB above full scale. It {fate}.")
