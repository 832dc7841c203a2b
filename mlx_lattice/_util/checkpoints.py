"""Reading a state dict from the files that training scripts write, without running their code."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util import torch_files
from mlx_lattice._util.files import PathLike
from mlx_lattice._util.tensor_files import read_tensors

Checkpoint = PathLike | Mapping[str, Any]
"""A file, or a state dict of MLX, NumPy or PyTorch arrays."""

_NESTS = ("model_state_dict", "state_dict", "model_state", "model")
_DEEPEST = 16
_TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar")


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


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {path} ({error}); save one plain array for each key, as in "
            f"numpy.savez(file, **arrays)."
        ) from None


def _read_safetensors(path: Path) -> dict[str, mx.array]:
    return read_tensors(path, float8_as_bytes=False)


_READERS = {".npz": _read_npz, ".safetensors": _read_safetensors}


def _is_scalar(value: Any) -> bool:
    return torch_files.is_scalar(value) if torch_files.is_tensor(value) else not value.ndim


def _under(name: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    starts = (f"{name}.", f"{name}/")
    return {k[len(name) + 1 :]: v for k, v in arrays.items() if k.startswith(starts)}


def _arrays_in(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(k): v for k, v in state.items() if torch_files.is_tensor(v) or is_array(v)}


def _is_nest(value: Any) -> bool:
    return isinstance(value, Mapping) and not torch_files.is_tensor(value)


def _inside(state: Mapping[Any, Any]) -> Mapping[Any, Any] | None:
    """What lies one level further in, if the weights are nested."""
    for name in _NESTS:
        if _is_nest(state.get(name)):
            inner = torch_files.entries_of(state[name])
            # A model's settings are often saved under "model" too, and hold no tensors.
            if _arrays_in(inner) or any(_is_nest(inner.get(each)) for each in _NESTS):
                return inner
    # A flat file spells nesting as a prefix, and may hold an epoch number beside it.
    arrays = _arrays_in(state)
    for name in (*_NESTS, "module"):
        inside = _under(name, arrays)
        others = (v for k, v in arrays.items() if not k.startswith((f"{name}.", f"{name}/")))
        if inside and ("state" in name or all(map(_is_scalar, others))):
            return inside
    return None


def _weights_in(content: Any, key: str | None) -> dict[str, Any] | str:
    """The arrays of the state dict, or else what was found in its place."""
    if not _is_nest(content):
        return "it is not a dict"
    state = torch_files.entries_of(content)
    found = f"its keys are {[str(name)[:60] for name in list(state)[:12]]}"
    if key is not None:
        is_nested = _is_nest(state.get(key))
        state = torch_files.entries_of(state[key]) if is_nested else _under(key, _arrays_in(state))
    for _ in range(_DEEPEST):
        inner = _inside(state)
        if inner is None:
            arrays = _arrays_in(state)
            # A loss or a step count may lie beside weights that are nested under some other name.
            return found if all(map(_is_scalar, arrays.values())) else arrays
        state = inner
    return f"it is nested more than {_DEEPEST} deep"


def _weights_of_file(path: Path, key: str | None) -> dict[str, Any] | str:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; give the path of a checkpoint.")
    if suffix in _READERS:
        return _weights_in(_READERS[suffix](path), key)
    if suffix not in _TORCH_SUFFIXES:
        known = ", ".join((*_TORCH_SUFFIXES, *_READERS))
        raise ValueError(f"{path} has an unknown suffix; use one of {known}.")
    with torch_files.opened(path) as file:
        weights = _weights_in(file.content, key)
        return weights if isinstance(weights, str) else file.read(weights)


def read_checkpoint(checkpoint: Checkpoint, key: str | None = None) -> dict[str, mx.array]:
    """The tensors of a checkpoint, under the names and in the layout that it has.

    Nesting under ``model_state_dict``, ``state_dict``, ``model_state`` or ``model`` is undone, and
    the ``module.`` prefix of data-parallel training is removed. Whatever else a file holds is
    passed over, and nothing that it names is imported or run.

    Args:
        checkpoint: A ``.pth``, ``.pt``, ``.npz`` or ``.safetensors`` file, or a loaded state dict.
            PyTorch need not be installed.
        key: The entry that holds the weights, if it has another name, such as ``"ema"``.
    """
    if isinstance(checkpoint, Mapping):
        where, arrays = "The checkpoint", _weights_in(checkpoint, key)
    else:
        where, arrays = str(checkpoint), _weights_of_file(Path(checkpoint), key)
    if isinstance(arrays, str):
        place = f"at its top or under {', '.join(_NESTS)}" if key is None else f"under {key!r}"
        raise ValueError(
            f"{where} holds no tensors {place}: {arrays}. Name the entry that has them, with "
            f"convert.read_checkpoint(file, key=...), or save the model's state_dict() alone."
        )
    tensors = {name: to_mlx(value, f"{name} of {where}") for name, value in arrays.items()}
    # A GPU could not permute float64.
    wide = {name: value for name, value in tensors.items() if value.dtype == mx.float64}
    return tensors | {name: value.astype(mx.float32, stream=mx.cpu) for name, value in wide.items()}
