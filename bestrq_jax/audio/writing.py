"""Audio back to a file."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from bestrq_jax.audio.headers import Header
from bestrq_jax.audio.reading import SAMPLE_RATE

# A WAV file counts its bytes in 32 bits, its header's included.
_MOST_WAV_BYTES = 2**32 - 2**16


def write_flac(path: Path, blocks: Iterable[np.ndarray]) -> None:
    """Writes 16-bit FLAC. Samples that were read from 16-bit PCM are kept exactly."""
    _write(path, map(_pcm16, blocks), SAMPLE_RATE, 1, "PCM_16", "FLAC")


def write_wav(path: Path, blocks: Iterable[np.ndarray], header: Header, *, pcm16: bool) -> None:
    """Writes 32-bit floats, which cannot clip, or 16-bit PCM. Past 4 GB the file is RF64."""
    size = header.frames * header.channels * (2 if pcm16 else 4)
    form = "WAV" if size < _MOST_WAV_BYTES else "RF64"
    blocks, subtype = (map(_pcm16, blocks), "PCM_16") if pcm16 else (blocks, "FLOAT")
    _write(path, blocks, header.rate, header.channels, subtype, form)


def _pcm16(block: np.ndarray) -> np.ndarray:
    return np.rint(block * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16)


def _write(
    path: Path, blocks: Iterable[np.ndarray], rate: int, channels: int, subtype: str, form: str
) -> None:
    try:
        name = os.fsencode(path)
        with soundfile.SoundFile(name, "w", rate, channels, subtype, format=form) as file:
            for block in blocks:
                file.write(block)
        # libsndfile does not report a failure to write the last block as it closes.
        with soundfile.SoundFile(name) as written:
            written.seek(file.frames - 1)
            written.read(1)
    except (soundfile.LibsndfileError, AssertionError) as error:
        raise OSError(f"cannot write in {path.parent}; is the disk full? ({error})") from None
