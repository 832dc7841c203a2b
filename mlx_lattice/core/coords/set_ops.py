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
    """Distinct coordinates. They are padded only where ``mx.compile`` traces them."""


def _geometries(**named: mx.array) -> tuple[Geometry, Geometry]:
    first, second = (Geometry.of_coords(coords, name=name) for name, coords in named.items())
    first.require_ndim(second, *named)
    return first, second


def _distinct(rows: mx.array, dtype: mx.Dtype, mask: mx.array | None = None) -> CoordinateSet:
    return CoordinateSet(*Merged(rows, mask).geometry.exported(dtype))


def downsample_coords(coords: mx.array, stride: PerAxis = 2) -> CoordinateSet:
    """The distinct cells ``floor(coords / stride)`` of each batch item, in first-seen order."""
    geometry = Geometry.of_coords(coords)
    strides = per_axis(stride, geometry.ndim, name="stride", minimum=1)
    return _distinct(geometry.rows // mx.array((1, *strides), mx.int32), coords.dtype)


def union_coords(lhs: mx.array, rhs: mx.array) -> CoordinateSet:
    """The distinct rows of ``lhs`` and then of ``rhs``, in first-seen order."""
    left, right = _geometries(lhs=lhs, rhs=rhs)
    return _distinct(mx.concatenate([left.rows, right.rows]), lhs.dtype)


def intersection_coords(lhs: mx.array, rhs: mx.array) -> CoordinateSet:
    """The distinct rows of ``lhs`` that ``rhs`` has too, in first-seen order."""
    left, right = _geometries(lhs=lhs, rhs=rhs)
    return _distinct(left.rows, lhs.dtype, backend.lookup_rows(right.index, left.rows) >= 0)


def lookup_coords(coords: mx.array, queries: mx.array) -> mx.array:
    """For each query, the first equal row of ``coords``, or −1; int32."""
    known, asked = _geometries(coords=coords, queries=queries)
    return backend.lookup_rows(known.index, asked.rows)


def contains_coords(coords: mx.array, queries: mx.array) -> mx.array:
    """For each query, whether ``coords`` has that row."""
    return lookup_coords(coords, queries) >= 0


def inverse_map(source: mx.array, target: mx.array) -> mx.array:
    """For each row of ``target``, the first equal row of ``source``, or −1; int32."""
    known, asked = _geometries(source=source, target=target)
    return backend.lookup_rows(known.index, asked.rows)
