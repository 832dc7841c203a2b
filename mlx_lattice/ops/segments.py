"""Reductions and gathers over segments of plain arrays, named as in ``torch_scatter``.

They run on the kernels that pooling uses, so results and gradients have the same bits on every run.
"""

import math
import operator
from typing import Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import Segments
from mlx_lattice.backend.mlx_internals import search_sorted
from mlx_lattice.engine.checks import (
    INT32_MAX,
    check_fits,
    checked_rows,
    first_true,
    require_array,
    require_choice,
    require_float,
)
from mlx_lattice.engine.hooks import interceptable

__all__ = ["gather_coo", "gather_csr", "scatter", "scatter_softmax", "segment_coo", "segment_csr"]

Reduce = Literal["sum", "add", "mean", "min", "max"]


def reduce_segments(values: mx.array, segments: Segments, reduce: Reduce) -> mx.array:
    """`backend.segment_reduce` under the names that ``torch_scatter`` has."""
    require_choice(reduce, get_args(Reduce), "reduce")
    if reduce == "min":
        # Subtracting from 0 leaves an empty segment +0.
        return 0 - backend.segment_reduce(-values, segments, "max")
    return backend.segment_reduce(values, segments, "sum" if reduce == "add" else reduce)


def _as_rows(src: mx.array, axis: int = 0) -> mx.array:
    require_array(src, "src")
    if not (isinstance(axis, int) and -src.ndim <= axis < src.ndim):
        raise ValueError(f"src has shape {src.shape}, so it has no axis {axis!r}; check dim.")
    moved = mx.moveaxis(src, axis, 0)
    return moved.reshape(len(moved), math.prod(moved.shape[1:]))


def _shaped_like(rows: mx.array, src: mx.array, axis: int = 0) -> mx.array:
    return mx.moveaxis(rows.reshape(len(rows), *mx.moveaxis(src, axis, 0).shape[1:]), 0, axis)


def _segments_of(
    src: mx.array, index: mx.array, dim: int, size: int | None
) -> tuple[mx.array, Segments]:
    """The rows to reduce, and their segments. An index for each element makes each one a row."""
    rows = _as_rows(src, dim)
    require_float(src, "src")
    require_array(index, "index")
    if not mx.issubdtype(index.dtype, mx.integer):
        raise ValueError(f"index must be integers, got {index.dtype}.")
    if size is None:
        largest = backend.read_back(index.max()) if index.size else -1
        if largest is None:
            raise ValueError("dim_size is unknown while mx.compile traces index; pass it.")
        size = max(int(largest) + 1, 0)
    if not hasattr(size, "__index__") or size < 0:
        raise ValueError(f"dim_size is {size!r}; it must be a non-negative int.")
    size, width = operator.index(size), rows.shape[1]
    check_fits("dim_size", size, 4 + width * src.dtype.size, "number the segments from 0")
    keys = checked_rows(mx.stop_gradient(index), size, "index")
    spans = index.ndim == src.ndim and all(
        n in (1, m) for n, m in zip(index.shape, src.shape, strict=True)
    )
    if index.size == len(rows) and (index.ndim == 1 or (spans and index.shape[dim] == len(rows))):
        return rows, backend.segments_from_keys(keys.flatten(), size)
    if not spans:
        raise ValueError(
            f"index has shape {index.shape}, and src has {src.shape}; for dim={dim} pass shape "
            f"({len(rows)},) or that of src. To reduce rows, pass dim=0."
        )
    check_fits("dim_size", size * width, 8, "number the segments from 0")
    keys = _as_rows(mx.broadcast_to(keys, src.shape), dim)
    keys = mx.where(keys < 0, -1, keys * width + mx.arange(width))
    return rows.reshape(rows.size, 1), backend.segments_from_keys(keys.flatten(), size * width)


@interceptable
def scatter(
    src: mx.array,
    index: mx.array,
    dim: int = -1,
    *,
    dim_size: int | None = None,
    reduce: Reduce = "sum",
) -> mx.array:
    """Reduce the entries of an array that have the same index.

    An index that does not occur gives 0. Tied maxima or minima share the gradient.

    Args:
        src: A float array.
        index: Integers in any order: one for each position on axis ``dim``, or an array that has as
            many axes as ``src`` and broadcasts to it.
        dim: The axis to reduce along. For the rows of an ``(N, C)`` array, pass 0.
        dim_size: The result's length on that axis. The default is the largest index plus one.
        reduce: ``"sum"`` or ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
    """
    rows, segments = _segments_of(src, index, dim, dim_size)
    reduced, width = reduce_segments(rows, segments, reduce), _as_rows(src, dim).shape[1]
    return _shaped_like(reduced if rows.shape[1] == width else reduced.reshape(-1, width), src, dim)


@interceptable
def scatter_softmax(
    src: mx.array, index: mx.array, dim: int = -1, *, dim_size: int | None = None
) -> mx.array:
    """Take the softmax among the entries of an array that have the same index.

    Args:
        src: A float array. The result has its shape.
        index: Integers, as `scatter` takes them.
        dim: The axis that ``index`` runs along. For the rows of an ``(N, C)`` array, pass 0.
        dim_size: The number of segments. The default is the largest index plus one.
    """
    rows, segments = _segments_of(src, index, dim, dim_size)
    wide, back = rows.astype(backend.accumulator(src.dtype)), backend.transposed(segments)
    peaks = backend.segment_reduce(mx.stop_gradient(wide), segments, "max")
    weights = mx.exp(wide - backend.gather_rows(peaks, back))
    shares = weights / backend.gather_rows(backend.segment_reduce(weights, segments), back)
    return _shaped_like(shares.reshape(_as_rows(src, dim).shape), src, dim).astype(src.dtype)


def segment_coo(
    src: mx.array, index: mx.array, *, dim_size: int | None = None, reduce: Reduce = "sum"
) -> mx.array:
    """Reduce the rows that have the same index. This is `scatter` along the first axis.

    Args:
        src: A float array of shape ``(N, ...)``.
        index: ``(N,)`` integers. They need not be sorted.
        dim_size: The number of rows in the result. The default is the largest index plus one.
        reduce: ``"sum"`` or ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.
    """
    _require_vector(index, "index")
    return scatter(src, index, 0, dim_size=dim_size, reduce=reduce)


def _require_vector(values: mx.array, name: str) -> None:
    require_array(values, name)
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {values.shape}; pass a vector.")


def _offsets(indptr: mx.array, n_rows: int) -> mx.array:
    _require_vector(indptr, "indptr")
    offsets = checked_rows(mx.stop_gradient(indptr), n_rows + 1, "indptr")
    if not offsets.size:
        raise ValueError("indptr is empty; for S segments it has S + 1 offsets.")
    fall = first_true(offsets[1:] < offsets[:-1])
    if fall is not None:
        raise ValueError(
            f"indptr falls from {offsets[fall].item()} to {offsets[fall + 1].item()}; pass the "
            f"running sum of the segments' lengths, starting with 0."
        )
    return backend.guarded(offsets, offsets[1:] < offsets[:-1], "indptr must not fall.")


def _owners(offsets: mx.array, n_rows: int) -> mx.array:
    """The segment of each row, or −1."""
    owners = search_sorted(offsets, mx.arange(n_rows), side="right").astype(mx.int32) - 1
    return mx.where(owners < offsets.size - 1, owners, -1)


@interceptable
def segment_csr(src: mx.array, indptr: mx.array, *, reduce: Reduce = "sum") -> mx.array:
    """Reduce each run of rows ``src[indptr[s]:indptr[s + 1]]`` to one.

    An empty run gives 0. Tied maxima or minima share the gradient.

    Args:
        src: A float array of shape ``(N, ...)``.
        indptr: ``(S + 1,)`` ascending integers from 0 to ``N``.
        reduce: ``"sum"`` or ``"add"``, ``"mean"``, ``"min"`` or ``"max"``.

    Returns:
        An array of shape ``(S, ...)``.
    """
    rows = _as_rows(src)
    require_float(src, "src")
    offsets = _offsets(indptr, len(rows))
    segments = backend.segments_from_keys(_owners(offsets, len(rows)), offsets.size - 1)
    return _shaped_like(reduce_segments(rows, segments, reduce), src)


@interceptable
def gather_coo(src: mx.array, index: mx.array) -> mx.array:
    """Take ``src[index]``, with a gradient that is summed in a fixed order.

    Args:
        src: An array of shape ``(S, ...)``.
        index: ``(N,)`` integers below ``S``, in any order.
    """
    rows = _as_rows(src)
    _require_vector(index, "index")
    picks = checked_rows(mx.stop_gradient(index), len(rows), "index")
    return _shaped_like(backend.gather_rows(rows, picks), src)


@interceptable
def gather_csr(src: mx.array, indptr: mx.array, *, size: int | None = None) -> mx.array:
    """Repeat each row over its run: rows ``indptr[s]:indptr[s+1]`` of the result are ``src[s]``.

    Args:
        src: An array of shape ``(S, ...)``.
        indptr: ``(S + 1,)`` ascending integers from 0.
        size: The number of rows in the result, of which those in no run are 0. The default is the
            last offset.
    """
    rows = _as_rows(src)
    if size is not None and (not hasattr(size, "__index__") or size < 0):
        raise ValueError(f"size is {size!r}; it must be a non-negative int.")
    offsets = _offsets(indptr, INT32_MAX - 1 if size is None else operator.index(size))
    if offsets.size != len(rows) + 1:
        raise ValueError(f"indptr has {offsets.size} offsets; {len(rows)} rows need one more.")
    last = backend.read_back(offsets[-1]) if size is None else size
    if last is None:
        raise ValueError("size is unknown while mx.compile traces indptr; pass it.")
    check_fits("The result", int(last), 8 + rows.shape[1] * src.dtype.size, "check indptr and size")
    return _shaped_like(backend.gather_rows(rows, _owners(offsets, int(last))), src)
