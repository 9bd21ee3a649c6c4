"""Writing a `.npy` file a block at a time, so that it need never be in memory."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bestrq_jax.data.files import atomic

_DTYPE = np.dtype("<f4")


def write_npy(path: Path, shape: tuple[int, ...], blocks: Iterable[np.ndarray]) -> None:
    """Joins `blocks` along the last axis but one. The file appears only when it is whole."""
    *_, frames, width = shape
    # Not through a memory map, which answers a full disk by killing the process.
    with atomic(path) as partial, partial.open("wb") as file:
        header = {"descr": _DTYPE.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        origin, done = file.tell(), 0
        for block in blocks:
            for index, layer in enumerate(block if block.ndim == 3 else [block]):
                file.seek(origin + (index * frames + done) * width * _DTYPE.itemsize)
                file.write(np.ascontiguousarray(layer, _DTYPE).data)
            done += block.shape[-2]
        assert done == frames
