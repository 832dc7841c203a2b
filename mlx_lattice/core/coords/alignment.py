"""Joining two coordinate sets."""

from dataclasses import dataclass
from typing import Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core._checks import require_choice
from mlx_lattice.core._geometry import Geometry
from mlx_lattice.core._merging import Merged
from mlx_lattice.core._records import CountedRows, check_vector

__all__ = ["SparseAlignment", "build_sparse_alignment"]

Join = Literal["inner", "left", "right", "outer"]


@dataclass(frozen=True, eq=False)
class SparseAlignment(CountedRows):
    """The rows of a join, and for each its row on either side, or −1."""

    lhs_rows: mx.array
    rhs_rows: mx.array

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vector(self.lhs_rows, self.capacity, "lhs_rows")
        check_vector(self.rhs_rows, self.capacity, "rhs_rows")


def rows_in(source: Geometry, target: Geometry) -> mx.array:
    """For each row of ``target``, the equal row of ``source``; −1 for none and for padding."""
    source.require_distinct()
    if source is target:
        return target.cleared(mx.arange(target.capacity, dtype=mx.int32), -1)
    return target.cleared(backend.lookup_rows(source.index, target.rows), -1)


def united(*sides: Geometry) -> Geometry:
    """The active rows of all sides, in first-seen order."""
    masks = [side.cleared(mx.ones(side.capacity, mx.bool_), False) for side in sides]
    return Merged(mx.concatenate([side.rows for side in sides]), mx.concatenate(masks)).geometry


def joined(lhs: Geometry, rhs: Geometry, join: Join) -> tuple[Geometry, mx.array, mx.array]:
    """The rows of the join, and each one's row on either side."""
    require_choice(join, get_args(Join), "join")
    lhs.require_ndim(rhs, "lhs", "rhs")
    if join == "outer":
        result = united(lhs, rhs)
    elif join == "inner":
        result = Merged(lhs.rows, rows_in(rhs, lhs) >= 0).geometry
    else:
        result = (lhs if join == "left" else rhs).coarsened((1,) * lhs.ndim)
    return result, rows_in(lhs, result), rows_in(rhs, result)


def alignment_of(lhs: Geometry, rhs: Geometry, join: Join, dtype: mx.Dtype) -> SparseAlignment:
    result, lhs_rows, rhs_rows = joined(lhs, rhs, join)
    return SparseAlignment(*result.exported(dtype), lhs_rows, rhs_rows)


def build_sparse_alignment(
    lhs_coords: mx.array,
    lhs_active_rows: mx.array | None,
    rhs_coords: mx.array,
    rhs_active_rows: mx.array | None,
    *,
    join: Join = "inner",
) -> SparseAlignment:
    """Join two sets of unique coordinates.

    ``inner`` gives the shared rows in the left order, ``left`` and ``right`` that side's rows, and
    ``outer`` the left rows and then those only on the right.
    """
    lhs = Geometry.of_coords(lhs_coords, lhs_active_rows, "lhs_coords")
    rhs = Geometry.of_coords(rhs_coords, rhs_active_rows, "rhs_coords")
    return alignment_of(lhs, rhs, join, lhs_coords.dtype)
