"""Codes along the Morton (Z-order) and Hilbert curves, and sorting by them."""

from dataclasses import dataclass
from typing import get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend.primitives.morton import (
    Order,
    curve_order,
    interleave,
    serial_order,
    unwound,
)
from mlx_lattice.engine.checks import check_vector, first_true, require_choice, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry

__all__ = [
    "CoordinateOrdering",
    "morton_codes",
    "morton_order",
    "morton_sort_coords",
    "serialization_codes",
    "serialize",
]

_CELL_BITS = 60
_BATCH_BITS = 3
_CODE_BITS = _CELL_BITS + _BATCH_BITS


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


def _within_bits(coords: mx.array, batch_bits: int, bits: int, remedy: str) -> mx.array:
    wide = coords.astype(mx.int64)
    excess = mx.concatenate([wide[:, :1] >> batch_bits, wide[:, 1:] >> bits], axis=1)
    if first_true(excess.astype(mx.bool_).flatten()) is not None:
        row = first_true(excess.any(axis=1))
        raise ValueError(
            f"coords row {row} is {coords[row].tolist()}, outside the range of a code: "
            f"0 <= batch < {1 << batch_bits} and 0 <= coordinate < 2**{bits}. {remedy}"
        )
    return backend.guarded(coords, excess != 0, f"coords is outside the range of a code. {remedy}")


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
            than ``60 // D`` bits. `morton_order` has no such limit, and `serialization_codes`
            gives the batch index all the bits that the coordinates leave.
    """
    ndim = _check_axes(coords)
    bits = _CELL_BITS // ndim
    coords = _within_bits(
        coords,
        _BATCH_BITS,
        bits,
        "Shift the coordinates, use serialization_codes for a larger batch, or sort with "
        "morton_order, which takes any int32 values.",
    )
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
    return _sorted_by(morton_order(coords), coords)


def _sorted_by(order: mx.array, coords: mx.array) -> CoordinateOrdering:
    if not order.size:
        return CoordinateOrdering(coords, order, order)
    inverse = mx.zeros_like(order)
    inverse[order] = mx.arange(order.size, dtype=mx.int32)
    return CoordinateOrdering(mx.take(coords, order, axis=0), order, inverse)


def serialize(coords: mx.array, order: Order = "z") -> CoordinateOrdering:
    """Sort coordinates by batch item, and then along a curve of Point Transformer V3.

    The sort is stable, and takes any int32 values and any batch size. The curve starts at the
    origin, or at the least coordinate of an axis that has negative ones, and fills the smallest
    cube of ``2**depth`` cells a side that holds the whole batch.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        order: ``"z"`` or ``"hilbert"``. ``"z-trans"`` and ``"hilbert-trans"`` exchange the first
            two axes. In ``"z"`` the last axis runs fastest, and in `morton_order` the first.

    Returns:
        The sorted rows, with the permutation that sorts them and its inverse.
    """
    _check_axes(coords)
    require_choice(order, get_args(Order), "order")
    return _sorted_by(serial_order(Geometry.of_coords(coords).rows, order), coords)


def serialization_codes(coords: mx.array, order: Order = "z", depth: int | None = None) -> mx.array:
    """Number each coordinate by its batch item, and its place along a curve of `serialize`.

    The place takes the lowest ``D·depth`` bits, and the batch index all the others, as in
    Pointcept. Shifting a code right by ``D`` bits gives that of the cell's parent.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates that are not negative, the batch index
            first.
        order: ``"z"``, ``"z-trans"``, ``"hilbert"`` or ``"hilbert-trans"``.
        depth: The curve fills a cube of ``2**depth`` cells a side. The default is the smallest
            that holds all coordinates.

    Returns:
        ``(N,)`` int64 codes.

    Raises:
        ValueError: A value is negative, or a code needs over 63 bits. `serialize` takes both.
    """
    ndim, rows = _check_axes(coords), Geometry.of_coords(coords).rows
    require_choice(order, get_args(Order), "order")
    most = min(_CODE_BITS // ndim, 31)
    if depth is None:
        largest = backend.read_back(rows[:, 1:].max()) if rows.size else 0
        if largest is None:
            raise ValueError("depth is unknown while mx.compile traces coords; pass it.")
        depth = min(int(largest).bit_length(), most)
    if not (isinstance(depth, int) and 0 <= depth <= most):
        raise ValueError(f"depth is {depth!r}; for {ndim} axes it must be an int from 0 to {most}.")
    rows = _within_bits(
        rows,
        _CODE_BITS - ndim * depth,
        depth,
        "Shift the coordinates, change depth, or sort with serialize, which has no such limit.",
    )
    ranks = interleave(unwound(rows[:, 1:].astype(mx.uint32), order, depth), depth)
    return ranks.astype(mx.int64) | rows[:, 0].astype(mx.int64) << ndim * depth
