"""Octree levels: parents with a bit for each child, and back.

Child ``(x & 1) + 2·(y & 1) + 4·(z & 1)`` has the bit of that number. An int32 holds the bits of up
to five axes. Coordinates always come back as int32.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.coords._records import CountedRows
from mlx_lattice.engine.checks import check_vector, first_true
from mlx_lattice.engine.children import child_offsets, child_rows, chosen_children
from mlx_lattice.engine.coordinate_set import Geometry

__all__ = [
    "OccupancyExpansion",
    "SparseOccupancy",
    "child_coords_from_indices",
    "occupancy_downsample",
    "occupancy_expand",
]

_MAX_AXES = 5


@dataclass(frozen=True, eq=False)
class SparseOccupancy(CountedRows):
    """One level of an octree: the parent cells, and which children each one has.

    Args:
        coords: ``(N, 1 + D)`` coordinates of the parents.
        active_rows: ``(1,)`` int32, the number of rows that are not padding.
        occupancy: ``(N,)`` int32. Bit ``(x & 1) + 2·(y & 1) + 4·(z & 1)`` is set if the child at
            ``(x, y, z)`` exists.
    """

    occupancy: mx.array

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vector(self.occupancy, self.capacity, "occupancy")


@dataclass(frozen=True, eq=False)
class OccupancyExpansion(CountedRows):
    """The children of one level of an octree, and where each one came from.

    Args:
        coords: ``(N, 1 + D)`` coordinates of the children.
        active_rows: ``(1,)`` int32, the number of rows that are not padding.
        parent_rows: ``(N,)`` int32, the row of each child's parent.
        child_indices: ``(N,)`` int32, each child's number ``(x & 1) + 2·(y & 1) + 4·(z & 1)``.
    """

    parent_rows: mx.array
    child_indices: mx.array

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vector(self.parent_rows, self.capacity, "parent_rows")
        check_vector(self.child_indices, self.capacity, "child_indices")


def _halves(geometry: Geometry) -> tuple[int, ...]:
    if geometry.ndim > _MAX_AXES:
        raise ValueError(
            f"coords has {geometry.ndim} spatial axes, and an int32 holds the children of at most "
            f"{_MAX_AXES}; use child_mask and subdivide, which take any number."
        )
    return (2,) * geometry.ndim


def _bits(numbers: np.ndarray) -> mx.array:
    return mx.array((1 << numbers).astype(np.uint32).view(np.int32))


def _checked_below(values: mx.array, bits: int, name: str) -> mx.array:
    wrong = (values >> bits).astype(mx.bool_) if bits < 32 else mx.zeros(0, mx.bool_)
    row = first_true(wrong)
    if row is not None:
        raise ValueError(
            f"{name} holds {values[row].item()} in row {row}, which is out of range; its values "
            f"must be between 0 and {(1 << bits) - 1}."
        )
    return backend.guarded(values, wrong, f"{name} must be between 0 and {(1 << bits) - 1}.")


def occupancy_downsample(coords: mx.array, active_rows: mx.array | None = None) -> SparseOccupancy:
    """Go one level up an octree: find the parents of some voxels, and their occupancy bits.

    Args:
        coords: ``(N, 1 + D)`` integer coordinates, the batch index first, with ``D ≤ 5``. They may
            repeat.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.

    Returns:
        The cells ``floor(coords / 2)``, in the order in which they first occur, each with a bit for
        every child that exists.
    """
    geometry = Geometry.of_coords(coords, active_rows)
    halves = _halves(geometry)
    cells, (parents, taps), count = backend.coarsen(geometry.index, halves)
    backend.settle(cells, parents, taps, count)
    coarse = Geometry.of_distinct(cells, count, may_pad=geometry.may_pad)
    if not coarse.capacity:
        return SparseOccupancy(*coarse.exported(), mx.zeros((0,), mx.int32))
    # Taps count with the last axis fastest, so a tap's child has its bits in reverse.
    bit_of_tap = _bits(np.ravel_multi_index(child_offsets(halves).T, halves))
    taps = geometry.cleared(taps)
    # A child that repeats writes one place twice, and padding writes the spare last column.
    present = mx.zeros((bit_of_tap.size, coarse.capacity + 1), mx.int32)
    present[taps, parents] = bit_of_tap[taps]
    return SparseOccupancy(*coarse.exported(), present[:, :-1].sum(axis=0))


def occupancy_expand(
    coords: mx.array, occupancy: mx.array, active_rows: mx.array | None = None
) -> OccupancyExpansion:
    """Go one level down an octree: list the children whose occupancy bits are set.

    Args:
        coords: ``(N, 1 + D)`` integer coordinates of the parents, with ``D ≤ 5``.
        occupancy: ``(N,)`` int32 bit masks, as `occupancy_downsample` returns.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.

    Returns:
        The children, parent by parent and lowest bit first.
    """
    geometry = Geometry.of_coords(coords, active_rows)
    halves, volume = _halves(geometry), 1 << geometry.ndim
    check_vector(occupancy, geometry.capacity, "occupancy")
    occupancy = _checked_below(geometry.cleared(occupancy), volume, "occupancy")
    mask = mx.stack([occupancy >> bit & 1 for bit in range(volume)], axis=1).astype(mx.bool_)
    children = chosen_children(geometry, mask, halves)
    backend.settle(children.parents, children.numbers)
    return OccupancyExpansion(*children.geometry.exported(), children.parents, children.numbers)


def child_coords_from_indices(parent_coords: mx.array, child_indices: mx.array) -> mx.array:
    """Compute the coordinates of one chosen child of each parent.

    Args:
        parent_coords: ``(N, 1 + D)`` integer coordinates, the batch index first, with ``D ≤ 5``.
        child_indices: ``(N,)`` int32 child numbers, ``(x & 1) + 2·(y & 1) + 4·(z & 1)``.

    Returns:
        ``(N, 1 + D)`` int32 coordinates, at twice the resolution.
    """
    geometry = Geometry.of_coords(parent_coords, name="parent_coords")
    halves = _halves(geometry)
    check_vector(child_indices, geometry.capacity, "child_indices")
    child_indices = _checked_below(child_indices, geometry.ndim, "child_indices")
    # Traced numbers are refused only afterwards, so they are kept from reading outside the table.
    return child_rows(geometry.rows, child_indices & ((1 << geometry.ndim) - 1), halves)
