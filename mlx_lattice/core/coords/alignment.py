"""Joining two coordinate sets."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_lattice.core.coords._records import CountedRows
from mlx_lattice.engine.checks import check_vector
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.joins import Join, joined

__all__ = ["SparseAlignment", "build_sparse_alignment"]


@dataclass(frozen=True, eq=False)
class SparseAlignment(CountedRows):
    """The voxels of a join of two coordinate sets, and where each one lies on either side.

    Args:
        coords: ``(N, 1 + D)`` coordinates of the join.
        active_rows: ``(1,)`` int32, the number of rows that are not padding.
        lhs_rows: ``(N,)`` int32, each voxel's row on the left side, or −1.
        rhs_rows: ``(N,)`` int32, each voxel's row on the right side, or −1.
    """

    lhs_rows: mx.array
    rhs_rows: mx.array

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vector(self.lhs_rows, self.capacity, "lhs_rows")
        check_vector(self.rhs_rows, self.capacity, "rhs_rows")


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
    """Join two coordinate sets, and match their rows.

    Args:
        lhs_coords: ``(N, 1 + D)`` unique coordinates, the batch index first.
        lhs_active_rows: ``(1,)`` int32, how many of them are not padding. None means all.
        rhs_coords: ``(M, 1 + D)`` unique coordinates.
        rhs_active_rows: The same count for ``rhs_coords``.
        join: ``"inner"`` gives the shared voxels in the left order, ``"left"`` and ``"right"`` that
            side's voxels, and ``"outer"`` the left ones followed by those only on the right.
    """
    lhs = Geometry.of_coords(lhs_coords, lhs_active_rows, "lhs_coords")
    rhs = Geometry.of_coords(rhs_coords, rhs_active_rows, "rhs_coords")
    return alignment_of(lhs, rhs, join, lhs_coords.dtype)
