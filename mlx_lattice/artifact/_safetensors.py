"""Safetensors files. ``mx.load`` refuses float64 even in unused tensors, and omits shapes from
its errors, so reading goes through NumPy."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mlx_lattice.artifact._syntax import brief

_MAX_HEADER_BYTES = 64 * 2**20
_DTYPES = {
    "BOOL": mx.bool_,
    "BF16": mx.bfloat16,
    "C64": mx.complex64,
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), mx.uint8),
    **{f"F{bits}": getattr(mx, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def read_tensors(path: Path) -> dict[str, mx.array]:
    """Every tensor of a file, evaluated, so that the file may change afterwards."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = _read_header(file, size, path)
        start = file.tell()
        entries = {key: _entry(key, entry, path) for key, entry in header.items()}
        tensors, previous_end = {}, 0
        for key in sorted(entries, key=lambda key: entries[key][:2]):
            begin, end, shape, dtype = entries[key]
            count = math.prod(shape)
            stored = max(0, min(end, size - start) - begin)
            if stored != count * dtype.size:
                fault = "truncated" if stored < count * dtype.size else "corrupt"
                raise ValueError(
                    f"{path} is {fault}: tensor {brief(key)!r} has shape {shape}, {count} values, "
                    f"but the file holds shape ({stored // dtype.size},) of it. Copy or export "
                    "the file again."
                )
            if begin < previous_end:
                raise ValueError(f"{path} is corrupt: tensor {brief(key)!r} overlaps another.")
            previous_end = end
            file.seek(start + min(begin, size))
            with mx.stream(mx.cpu):
                data = mx.array(np.frombuffer(file.read(stored), np.uint8))
                tensors[key] = data.view(dtype).reshape(shape)
            mx.eval(tensors[key])
    return tensors


def _read_header(file: BinaryIO, size: int, path: Path) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    fault = f"{path} is truncated, or is not a safetensors file"
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError(f"{fault}: its {size:,} bytes do not hold a header of {length:,}.")
    try:
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{fault}: its header is not a JSON object.") from None
    return header


def _entry(key: str, entry: Any, path: Path) -> tuple[int, int, tuple[int, ...], mx.Dtype]:
    try:
        (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
        dtype = _DTYPES[entry["dtype"]]
        are_sizes = all(type(number) is int and number >= 0 for number in (begin, end, *shape))
        if are_sizes and len(shape) <= 32 and max(shape, default=0) < 2**31:
            return begin, end, shape, dtype
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{path} has a bad entry for tensor {brief(key)!r}: {brief(entry)}.")


def write_tensors(path: Path, tensors: Mapping[str, mx.array]) -> None:
    """Write to exactly ``path``, whatever its suffix."""
    for key, tensor in tensors.items():
        if not (isinstance(key, str) and isinstance(tensor, mx.array)):
            raise ValueError(
                f"weights must map names to mx.array; {key!r} is a {type(tensor).__name__}."
            )
    with path.open("wb") as file:
        mx.save_safetensors(file, dict(tensors))
