"""Conversions that keep float64, and the stream on which each dtype can run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import HollowArray

Components = Sequence[mx.array]


def on_gpu(dtype: mx.Dtype) -> bool:
    """Whether arrays of this dtype are computed on a GPU."""
    return dtype != mx.float64 and mx.default_device().type == mx.gpu


def stream_for(*dtypes: mx.Dtype) -> AbstractContextManager[Any]:
    """The CPU stream if any dtype is float64, which no GPU has; else the current stream."""
    if mx.float64 in dtypes and mx.default_device().type != mx.cpu:
        return mx.stream(mx.cpu)
    return nullcontext()


def alias(array: mx.array, kind: type[mx.array] = mx.array) -> Any:
    """A new Python object of class ``kind`` for the same values."""
    with stream_for(array.dtype):
        return kind(array)


def to_mlx(data: Any) -> mx.array:
    """An MLX array of the same dtype, which later assignment to ``data`` does not change."""
    if isinstance(data, mx.array) and not isinstance(data, HollowArray):
        return alias(data)
    host = np.asarray(data)
    if host.dtype.kind not in "biuf":
        raise ValueError(f"Expected an array of real numbers, but got {type(data).__name__}.")
    if host.dtype != np.float64:
        return mx.array(host)
    typed = hasattr(data, "dtype")
    return mx.array(host, dtype=mx.float64 if typed or not on_gpu(mx.float32) else mx.float32)


def to_floats(data: Any) -> mx.array:
    """Like `to_mlx`, in float32 or float64; integers take the best dtype of the device."""
    array = to_mlx(data)
    if mx.issubdtype(array.dtype, mx.floating):
        return array if array.dtype == mx.float64 else array.astype(mx.float32)
    return array.astype(mx.float32 if on_gpu(mx.float32) else mx.float64)


def cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """``array`` in ``dtype``, converted on a stream that has both dtypes."""
    with stream_for(array.dtype, dtype):
        return array.astype(dtype)


def widest(*dtypes: mx.Dtype) -> mx.Dtype:
    """float64 if any dtype is, else float32."""
    return mx.float64 if mx.float64 in dtypes else mx.float32


def to_host(array: Any) -> np.ndarray:
    """A float64 NumPy array, which shares memory with ``array`` where it can."""
    return np.asarray(array, dtype=np.float64)


def int32(indices: np.ndarray) -> mx.array:
    """Host indices as an MLX array."""
    return mx.array(indices.astype(np.int32))


def take(array: mx.array, indices: np.ndarray, axis: int = 0) -> mx.array:
    """Gather along an axis by host indices."""
    return mx.take(array, int32(indices), axis=axis)


# Each component is kept contiguous: elementwise operations on strided columns are three times
# slower on the CPU, and one split differentiates more cheaply than a slice per column.
def unstack(array: mx.array) -> Components:
    """The entries of the last axis, as separate arrays."""
    columns = mx.contiguous(mx.moveaxis(array, -1, 0))
    return [part.squeeze(0) for part in mx.split(columns, array.shape[-1])]


def stack(components: Components) -> mx.array:
    """The inverse of `unstack`."""
    return mx.moveaxis(mx.stack(list(components)), 0, -1)
