"""Set operations on bare coordinates. Every row is active, and rows may repeat."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.coords._records import CountedRows
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.joins import Merged

__all__ = [
    "CoordinateSet",
    "contains_coords",
    "downsample_coords",
    "intersection_coords",
    "inverse_map",
    "lookup_coords",
    "union_coords",
]


@dataclass(frozen=True, eq=False)
class CoordinateSet(CountedRows):
    """Distinct coordinates, as the set operations return them.

    Args:
        coords: ``(N, 1 + D)`` coordinates, the batch index first.
        active_rows: ``(1,)`` int32, the number of rows that are not padding. There is padding only
            if you asked for a ``capacity``.
    """


def _geometries(**named: mx.array) -> tuple[Geometry, Geometry]:
    first, second = (Geometry.of_coords(coords, name=name) for name, coords in named.items())
    first.require_ndim(second, *named)
    return first, second


def _distinct(
    rows: mx.array, dtype: mx.Dtype, capacity: int | None, mask: mx.array | None = None
) -> CoordinateSet:
    return CoordinateSet(*Merged(rows, mask, capacity=capacity).geometry.exported(dtype))


def downsample_coords(
    coords: mx.array, stride: PerAxis = 2, *, capacity: int | None = None
) -> CoordinateSet:
    """Find the distinct cells ``floor(coords / stride)``, in the order in which they first occur.

    Args:
        coords: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        stride: The size of a cell, as one int or one for each axis.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.
    """
    geometry = Geometry.of_coords(coords)
    strides = per_axis(stride, geometry.ndim, name="stride", minimum=1)
    return _distinct(geometry.rows // mx.array((1, *strides), mx.int32), coords.dtype, capacity)


def union_coords(lhs: mx.array, rhs: mx.array, *, capacity: int | None = None) -> CoordinateSet:
    """Find the distinct rows of two arrays: those of ``lhs`` in order, and then the rest.

    Args:
        lhs: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        rhs: ``(M, 1 + D)`` coordinates, which may repeat too.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.
    """
    left, right = _geometries(lhs=lhs, rhs=rhs)
    return _distinct(mx.concatenate([left.rows, right.rows]), lhs.dtype, capacity)


def intersection_coords(
    lhs: mx.array, rhs: mx.array, *, capacity: int | None = None
) -> CoordinateSet:
    """Find the distinct rows that both arrays have, in the order of ``lhs``.

    Args:
        lhs: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        rhs: ``(M, 1 + D)`` coordinates, which may repeat too.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.
    """
    left, right = _geometries(lhs=lhs, rhs=rhs)
    return _distinct(
        left.rows, lhs.dtype, capacity, backend.lookup_rows(right.index, left.rows) >= 0
    )


def lookup_coords(coords: mx.array, queries: mx.array) -> mx.array:
    """Find the row at which each query occurs.

    Args:
        coords: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        queries: ``(Q, 1 + D)`` coordinates to look for.

    Returns:
        ``(Q,)`` int32: the first equal row of ``coords``, or −1.
    """
    known, asked = _geometries(coords=coords, queries=queries)
    return backend.lookup_rows(known.index, asked.rows)


def contains_coords(coords: mx.array, queries: mx.array) -> mx.array:
    """Test whether each query occurs among some coordinates.

    Args:
        coords: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        queries: ``(Q, 1 + D)`` coordinates to look for.

    Returns:
        A ``(Q,)`` bool array.
    """
    return lookup_coords(coords, queries) >= 0


def inverse_map(source: mx.array, target: mx.array) -> mx.array:
    """Find the row of ``source`` for each row of ``target``, as `lookup_coords` does.

    Args:
        source: ``(N, 1 + D)`` integer coordinates, the batch index first. They may repeat.
        target: ``(M, 1 + D)`` coordinates to look for.

    Returns:
        ``(M,)`` int32: the first equal row of ``source``, or −1.
    """
    known, asked = _geometries(source=source, target=target)
    return backend.lookup_rows(known.index, asked.rows)
