"""Morton (Z-order) codes, and sorting along their curve."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend.primitives.morton import curve_order, interleave
from mlx_lattice.engine.checks import check_vector, first_true, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry

__all__ = ["CoordinateOrdering", "morton_codes", "morton_order", "morton_sort_coords"]

_CELL_BITS = 60
_BATCH_BITS = 3


@dataclass(frozen=True, eq=False)
class CoordinateOrdering:
    """Sorted coordinates, with the permutation that sorts them and its inverse.

    Args:
        coords: ``(N, 1 + D)``, the input's rows in sorted order.
        order: ``(N,)`` int32, the input row at each sorted position.
        inverse_rows: ``(N,)`` int32, the sorted position of each input row.
    """

    coords: mx.array
    order: mx.array
    inverse_rows: mx.array

    def __post_init__(self) -> None:
        validate_coords(self.coords, ndim=None)
        check_vector(self.order, self.coords.shape[0], "order")
        check_vector(self.inverse_rows, self.coords.shape[0], "inverse_rows")


def _check_axes(coords: mx.array) -> int:
    validate_coords(coords, ndim=None)
    ndim = coords.shape[1] - 1
    if ndim > _CELL_BITS:
        raise ValueError(
            f"coords has {ndim} spatial axes; a Morton curve takes up to {_CELL_BITS}."
        )
    return ndim


def morton_codes(coords: mx.array) -> mx.array:
    """Pack each coordinate into its Morton (Z-order) code.

    Bit ``n`` of axis ``a`` goes to bit ``D·n + a`` of the code, and the batch index starts at bit
    60.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.

    Returns:
        ``(N,)`` int64 codes.

    Raises:
        ValueError: A batch index is outside ``0..7``, or a coordinate is negative or needs more
            than ``60 // D`` bits. `morton_order` has no such limit.
    """
    ndim = _check_axes(coords)
    bits = _CELL_BITS // ndim
    excess = coords.astype(mx.int64) >> mx.array((_BATCH_BITS, *[bits] * ndim), mx.int64)
    if first_true(excess.astype(mx.bool_).flatten()) is not None:
        row = first_true(excess.any(axis=1))
        raise ValueError(
            f"coords row {row} is {coords[row].tolist()}, outside the range of a Morton code: "
            f"0 <= batch < {1 << _BATCH_BITS} and 0 <= coordinate < 2**{bits}. Shift the "
            f"coordinates, or sort with morton_order, which takes any int32 values."
        )
    coords = backend.guarded(coords, excess != 0, "coords is outside the range of a Morton code.")
    return interleave(coords[:, 1:], bits).astype(mx.int64) | (
        coords[:, 0].astype(mx.int64) << _CELL_BITS
    )


def morton_order(coords: mx.array) -> mx.array:
    """Find the order that sorts coordinates by batch item, and then along the Morton curve.

    The sort is stable, and right for all int32 values. Negative coordinates come before the others
    on their axis.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.

    Returns:
        ``(N,)`` int32 row numbers, so that ``coords[order]`` is sorted.
    """
    _check_axes(coords)
    rows = Geometry.of_coords(coords).rows
    if not rows.size:
        return mx.zeros((0,), mx.int32)
    largest = backend.read_back(mx.maximum(rows.max(), ~rows.min()))
    return curve_order(rows, 32 if largest is None else int(largest).bit_length() + 1)


def morton_sort_coords(coords: mx.array) -> CoordinateOrdering:
    """Sort coordinates by batch item, and then along the Morton curve.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.

    Returns:
        The sorted rows, with the permutation of `morton_order` and its inverse.
    """
    order = morton_order(coords)
    if not order.size:
        return CoordinateOrdering(coords, order, order)
    inverse = mx.zeros_like(order)
    inverse[order] = mx.arange(order.size, dtype=mx.int32)
    return CoordinateOrdering(mx.take(coords, order, axis=0), order, inverse)
