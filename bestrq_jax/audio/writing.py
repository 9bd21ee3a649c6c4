"""Model audio back to a file."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from bestrq_jax.audio.reading import SAMPLE_RATE


def write_flac(path: Path, blocks: Iterable[np.ndarray]) -> None:
    """Writes 16-bit FLAC. Samples that were read from 16-bit PCM are kept exactly."""
    try:
        with soundfile.SoundFile(
            os.fsencode(path), "w", SAMPLE_RATE, 1, "PCM_16", format="FLAC"
        ) as file:
            for block in blocks:
                file.write(np.rint(block * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16))
        # libsndfile does not report a failure to write the last block as it closes.
        with soundfile.SoundFile(os.fsencode(path)) as written:
            written.seek(file.frames - 1)
            written.read(1)
    except (soundfile.LibsndfileError, AssertionError) as error:
        raise OSError(f"cannot write in {path.parent}; is the disk full? ({error})") from None
