"""Reading and writing safetensors files.

``mx.load`` refuses a file that holds float64, and the safetensors library gives no bfloat16 to MLX
or NumPy. So the library parses and checks a file, and each tensor's bytes are viewed as MLX's type.
"""

import math
import os
from collections.abc import Mapping

import mlx.core as mx
import numpy as np
import safetensors

from mlx_lattice._util.files import PathLike, atomic_path

_DTYPES = {
    "BOOL": mx.bool_,
    "BF16": mx.bfloat16,
    "C64": mx.complex64,
    **{f"F{bits}": getattr(mx, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_FLOAT8_AS_BYTES = dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), mx.uint8)


def _entries(
    path: PathLike, dtypes: Mapping[str, mx.Dtype]
) -> list[tuple[str, list[int], mx.Dtype]]:
    """Each tensor's name, shape and type, in the order in which they are stored."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). Copy or export it again."
        ) from None
    entries = []
    for key, tensor in slices.items():
        dtype, shape = tensor.get_dtype(), tensor.get_shape()
        if dtype not in dtypes or max(shape, default=0) >= 2**31:
            raise ValueError(
                f"{path} holds {key!r} as {dtype} of shape {tuple(shape)}, which MLX cannot hold. "
                "Save that tensor in another type, or leave it out."
            )
        entries.append((key, shape, dtypes[dtype]))
    return entries


def read_tensors(path: PathLike, *, float8_as_bytes: bool = True) -> dict[str, mx.array]:
    """Every tensor of a file, evaluated, so that the file may change afterwards.

    MLX has no 8-bit floats. They come as their bytes, as from ``mx.load``, or else are refused.
    """
    tensors = {}
    with open(path, "rb") as file:
        entries = _entries(path, _DTYPES | _FLOAT8_AS_BYTES if float8_as_bytes else _DTYPES)
        sizes = [math.prod(shape) * dtype.size for _, shape, dtype in entries]
        # The library has checked that the tensors fill the end of the file, with no gaps.
        file.seek(-sum(sizes), os.SEEK_END)
        for (key, shape, dtype), size in zip(entries, sizes, strict=True):
            data = mx.array(np.frombuffer(file.read(size), np.uint8))
            tensors[key] = data.view(dtype, stream=mx.cpu).reshape(shape, stream=mx.cpu)
            mx.eval(tensors[key])
    return tensors


def write_tensors(
    path: PathLike, tensors: Mapping[str, mx.array], metadata: dict[str, str] | None = None
) -> None:
    """Write atomically to exactly ``path``, whatever its suffix."""
    for key, tensor in tensors.items():
        if not (isinstance(key, str) and isinstance(tensor, mx.array)):
            raise ValueError(
                f"weights must map names to mx.array; {key!r} is a {type(tensor).__name__}."
            )
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        mx.save_safetensors(file, dict(tensors), metadata)
