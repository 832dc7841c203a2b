"""Taking arrays as ported code passes them."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util.checkpoints import to_mlx
from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, narrow

as_array = to_mlx


def on_host(values: Any) -> np.ndarray:
    if hasattr(values, "is_cuda"):
        values = values.detach().cpu()
        values = values.float() if dtype_name(values.dtype) == "bfloat16" else values
    if isinstance(values, mx.array) and values.dtype == mx.bfloat16:
        values = values.astype(mx.float32)
    return np.asarray(values)


def floored(values: Any, name: str) -> np.ndarray:
    """A matrix of positions as int32 cells, rounded down in the precision that it has."""
    plain = on_host(values)
    if plain.ndim != 2 or plain.dtype.kind not in "iuf":
        raise ValueError(
            f"{name} must be a matrix of numbers, one row a point; got {plain.dtype} of shape "
            f"{plain.shape}."
        )
    cells = np.floor(plain, dtype=np.float64) if plain.dtype.kind == "f" else plain
    if cells.size and not INT32_MIN <= cells.min() <= cells.max() <= INT32_MAX:
        row = np.argmin(((cells >= INT32_MIN) & (cells <= INT32_MAX)).all(axis=1))
        raise ValueError(
            f"{name} row {row} is {plain[row].tolist()}; coordinates must be finite and within "
            f"the int32 range. Drop such points, or move the origin."
        )
    return cells.astype(np.int32, order="C", copy=False)


def as_cells(values: Any, name: str) -> mx.array:
    """`floored` as an MLX array. An int32 one is returned as it is, and may be traced."""
    if (
        isinstance(values, mx.array)
        and values.ndim == 2
        and mx.issubdtype(values.dtype, mx.integer)
    ):
        return values if values.dtype == mx.int32 else narrow(values, name)
    return mx.array(floored(values, name))


def cast(values: mx.array, dtype: mx.Dtype) -> mx.array:
    # A GPU has no float64.
    return values.astype(dtype, stream=mx.cpu if mx.float64 in (dtype, values.dtype) else None)


def dtype_name(dtype: Any) -> str:
    """``float32`` for that dtype of MLX, NumPy or PyTorch."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def dtype_among(*arguments: Any) -> mx.Dtype | None:
    """The dtype that a call of ``to`` asks for. Its other arguments name a device."""
    for argument in arguments:
        if isinstance(argument, mx.array | mx.Dtype):
            return argument.dtype if isinstance(argument, mx.array) else argument
        if isinstance(argument, type | np.dtype) or type(argument).__name__ == "dtype":
            dtype = getattr(mx, dtype_name(argument), None)
            if not isinstance(dtype, mx.Dtype):
                raise ValueError(f"The dtype is {argument!r}; pass one such as mx.float16.")
            return dtype
    return None
