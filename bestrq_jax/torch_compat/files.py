"""State dicts on disk, as NumPy arrays. Only `.ckpt` files need PyTorch."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bestrq_jax.errors import UserError

CKPT, SAFETENSORS = ".ckpt", ".safetensors"

# Before it, a crafted file could run code even under `weights_only`.
_OLDEST_SAFE_TORCH = "2.10"
_INSTALL = "Run `pip install 'torch>=2.10'`"


def encode(state: Mapping[str, np.ndarray | int], suffix: str) -> bytes | memoryview:
    """The bytes of a file that holds `state`."""
    if suffix == SAFETENSORS:
        # It would write a transposed view in the order of its memory.
        return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in state.items()})
    torch = _import_torch(", or pass --format safetensors")
    tensors = {k: v if isinstance(v, int) else _tensor(torch, v) for k, v in state.items()}
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getbuffer()


def _tensor(torch: Any, array: np.ndarray) -> Any:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def read(path: Path) -> dict[Any, Any]:
    """The dictionary in a file, with arrays for tensors. Nothing in the file is executed."""
    try:
        state = safetensors.numpy.load_file(path) if path.suffix == SAFETENSORS else _unpickle(path)
    except (UserError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or holds objects besides tensors, which could run code and are"
            " never loaded. Copy it again, or save a plain state dict."
        ) from None
    except Exception as error:  # Both libraries raise whatever their parsers run into.
        reason = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise UserError(f"{path} is damaged ({reason}). Copy it again.") from None
    if not isinstance(state, dict):
        raise UserError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return state


def _import_torch(otherwise: str = "") -> Any:
    try:
        import torch
    except ImportError:
        raise UserError(f"{CKPT} files need PyTorch. {_INSTALL}{otherwise}.") from None
    return torch


def _unpickle(path: Path) -> Any:
    torch = _import_torch()
    # `__version__` compares as a version, not as text.
    if torch.__version__ < _OLDEST_SAFE_TORCH:
        raise UserError(
            f"torch {torch.__version__} can be made to run code by the file it loads. {_INSTALL}."
        )

    def as_arrays(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_arrays(inner) for key, inner in value.items()}
        if isinstance(value, torch.Tensor):
            # NumPy has no bfloat16.
            return (value.float() if value.is_floating_point() else value).detach().numpy()
        return value

    return as_arrays(torch.load(path, map_location="cpu", weights_only=True))
