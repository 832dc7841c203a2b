"""Reading a state dict from the files that training scripts write, without running their code."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike
from mlx_lattice._util.tensor_files import read_tensors

Checkpoint = PathLike | Mapping[str, Any]
"""A file, or a state dict of MLX, NumPy or PyTorch arrays."""

_NESTS = ("model_state_dict", "state_dict", "model")


def is_array(value: Any) -> bool:
    """Whether ``value`` is an MLX, NumPy or PyTorch array."""
    return isinstance(value, mx.array | np.ndarray | np.generic) or hasattr(value, "is_cuda")


def to_mlx(value: Any, name: str) -> mx.array:
    """An MLX, NumPy or PyTorch array as an MLX one. float64 becomes float32; int64 is kept."""
    if hasattr(value, "is_cuda"):
        if value.is_meta:
            raise ValueError(f"{name} is a meta tensor, with no values; save the trained model.")
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return mx.array(value.float().numpy()).astype(mx.bfloat16)
    if isinstance(value, mx.array):
        return value
    try:
        plain = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a dense array of numbers: {error}") from None
    if plain.dtype.kind not in "biuf":
        raise ValueError(f"{name} is a {type(value).__name__} of {plain.dtype}; pass numbers.")
    plain = plain.astype(plain.dtype.newbyteorder("="), order="C", copy=False)
    return mx.array(plain, mx.int64) if plain.dtype == np.int64 else mx.array(plain)


def _read_torch(path: Path) -> Any:
    torch = require("torch", extra="convert")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        holds = f"it holds {culprit[1]}" if culprit else "it is damaged, or holds more than tensors"
        raise ValueError(
            f"PyTorch refuses {path} as unsafe under weights_only=True: {holds}. If you trust it, "
            f"load it where it was trained and save the tensors alone again: "
            f"torch.save(model.state_dict(), 'weights.pth')."
        ) from None
    except OSError:
        raise
    except Exception as error:  # The unpickler fails in a different way for each kind of damage.
        reason = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise ValueError(
            f"{path} is not a readable PyTorch checkpoint ({reason}); copy it again, or save it "
            f"with torch.save(model.state_dict(), 'weights.pth')."
        ) from None


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {path} ({error}); save one plain array for each key, as in "
            f"numpy.savez(file, **arrays)."
        ) from None


_READERS = {
    **dict.fromkeys((".pth", ".pt", ".ckpt", ".bin", ".tar"), _read_torch),
    ".npz": _read_npz,
    ".safetensors": read_tensors,
}


def _read_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; give the path of a checkpoint.")
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path} has an unknown suffix; use one of {', '.join(_READERS)}.")
    return _READERS[path.suffix.lower()](path)


def _unnested(state: Mapping[str, Any]) -> dict[str, Any]:
    nest = next((name for name in _NESTS if isinstance(state.get(name), Mapping)), None)
    if nest is not None:
        return _unnested(state[nest])
    arrays = {str(key): value for key, value in state.items() if is_array(value)}
    # A flat file spells nesting as a prefix, and may hold an epoch number beside it.
    for name in (*_NESTS, "module"):
        inside = {k[len(name) + 1 :]: v for k, v in arrays.items() if re.match(rf"{name}[./]", k)}
        others = (v for k, v in arrays.items() if not re.match(rf"{name}[./]", k))
        if inside and (name.endswith("state_dict") or not any(v.ndim for v in others)):
            return _unnested(inside)
    return arrays


def read_checkpoint(checkpoint: Checkpoint) -> dict[str, mx.array]:
    """The tensors of a checkpoint, under the names and in the layout that it has.

    Nesting under ``model_state_dict``, ``state_dict`` or ``model`` is undone, and the ``module.``
    prefix of data-parallel training is removed.

    Args:
        checkpoint: A ``.pth``, ``.pt``, ``.npz`` or ``.safetensors`` file, or a loaded state dict.
            PyTorch's formats need the ``convert`` extra, and are read with ``weights_only=True``.
    """
    where = "The checkpoint" if isinstance(checkpoint, Mapping) else str(checkpoint)
    state = checkpoint if isinstance(checkpoint, Mapping) else _read_file(Path(checkpoint))
    arrays = _unnested(state) if isinstance(state, Mapping) else {}
    # A loss or a step count may lie beside weights that are nested under some other name.
    if not any(value.ndim for value in arrays.values()):
        is_dict = isinstance(state, Mapping)
        found = f"its keys are {list(state)[:12]}" if is_dict else "it is not a dict"
        raise ValueError(
            f"{where} holds no tensors at its top or under {', '.join(_NESTS)}: {found}. Save the "
            f"model's state_dict() alone."
        )
    tensors = {key: to_mlx(value, f"{key} of {where}") for key, value in arrays.items()}
    # A GPU could not permute float64.
    wide = {key: value for key, value in tensors.items() if value.dtype == mx.float64}
    return tensors | {key: value.astype(mx.float32, stream=mx.cpu) for key, value in wide.items()}
