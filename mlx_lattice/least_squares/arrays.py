"""Conversions that keep float64, and where each dtype is computed.

No GPU has float64, and MLX's operators always use its default device, which all threads share. So
our own float64 work names the CPU in each call of MLX, or is done in NumPy.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import (
    HollowArray,
    initialize,
    intended_device,
    retry_on_cpu,
    snapshot,
)

Working = Any
"""An array to compute on with operators: NumPy's for float64, and MLX's for float32."""

_Result = TypeVar("_Result")
_in_float64 = ContextVar("in_float64", default=False)


def on_gpu(dtype: mx.Dtype) -> bool:
    """Whether arrays of this dtype are computed on a GPU."""
    return dtype != mx.float64 and not _in_float64.get() and intended_device().type == mx.gpu


def stream_for(*dtypes: mx.Dtype) -> mx.DeviceType | None:
    """The ``stream`` argument of an operation on these dtypes."""
    return mx.cpu if mx.float64 in dtypes else None


def call_in(dtype: mx.Dtype, function: Callable[[], _Result]) -> _Result:
    """Call code that computes in ``dtype`` and may name no stream, such as a user's."""
    if dtype != mx.float64:
        return function()
    token = _in_float64.set(True)
    try:
        return retry_on_cpu(function)
    finally:
        _in_float64.reset(token)


def alias(array: mx.array, kind: type[mx.array] = mx.array) -> Any:
    """A new Python object of class ``kind`` for the same values."""
    if kind is mx.array:
        return snapshot(array)
    new = kind.__new__(kind)
    initialize(new, array)
    return new


def to_mlx(data: Any) -> mx.array:
    """An MLX array of the same dtype, which later assignment to ``data`` does not change."""
    if isinstance(data, mx.array) and not isinstance(data, HollowArray):
        return alias(data)
    host = np.asarray(data)
    if host.dtype.kind not in "biuf":
        raise ValueError(f"Expected an array of real numbers, but got {type(data).__name__}.")
    return mx.array(host, mx.float64) if host.dtype == np.float64 else mx.array(host)


def to_floats(data: Any) -> mx.array:
    """Like `to_mlx`, in float32 or float64; lists and integers take the device's best dtype."""
    array = to_mlx(data)
    if hasattr(data, "dtype") and mx.issubdtype(array.dtype, mx.floating):
        return cast(array, widest(array.dtype))
    return cast(array, mx.float32 if on_gpu(mx.float32) else mx.float64)


def cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """``array`` in ``dtype``, converted on a stream that has both dtypes."""
    return array.astype(dtype, stream=stream_for(array.dtype, dtype))


def widest(*dtypes: mx.Dtype) -> mx.Dtype:
    """float64 if any dtype is, else float32."""
    return mx.float64 if mx.float64 in dtypes else mx.float32


def to_host(array: Any) -> np.ndarray:
    """A float64 NumPy array, which shares memory with ``array`` where it can."""
    return np.asarray(array, dtype=np.float64)


def working(array: mx.array | np.ndarray, dtype: mx.Dtype) -> Working:
    """``array`` as a working array of ``dtype``."""
    if isinstance(array, np.ndarray):
        return to_host(array) if dtype == mx.float64 else mx.array(array, dtype)
    return np.asarray(cast(array, dtype)) if dtype == mx.float64 else cast(array, dtype)


def dtype_of(array: Working) -> mx.Dtype:
    return mx.float64 if isinstance(array, np.ndarray) else array.dtype


def library_of(array: Working) -> Any:
    """NumPy or MLX, for the functions that both have."""
    return np if isinstance(array, np.ndarray) else mx


def contiguous(array: Working) -> Working:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else mx.contiguous(array)


def int32(indices: np.ndarray) -> mx.array:
    """Host indices as an MLX array."""
    return mx.array(indices.astype(np.int32))


def take(array: Working, indices: np.ndarray, axis: int = 0) -> Working:
    """Gather along an axis of a NumPy or MLX array by host indices."""
    if isinstance(array, np.ndarray):
        return array.take(indices, axis=axis)
    return mx.take(array, int32(indices), axis=axis, stream=stream_for(array.dtype))
