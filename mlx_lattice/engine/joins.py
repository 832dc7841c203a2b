"""Choosing rows: by a mask, by merging equal coordinates, and by joining two sets."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.engine.checks import require_choice, require_float
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.padding import fitted

Merge = Literal["first", "mean", "sum", "max"]

Join = Literal["inner", "left", "right", "outer"]
BinaryOp = Literal["add", "sub", "mul", "div", "maximum", "minimum"]

BINARY_OPS: dict[str, Callable[[Any, Any], mx.array]] = {
    "add": mx.add,
    "sub": mx.subtract,
    "mul": mx.multiply,
    "div": mx.divide,
    "maximum": mx.maximum,
    "minimum": mx.minimum,
}


def true_rows(mask: mx.array) -> tuple[mx.array, mx.array | None]:
    """Where a vector is true. If it is traced, the rows are padded with −1 and have a count."""
    known = backend.read_back(mask)
    if known is not None:
        # Going through the host also cuts the rows loose from the features that made the mask.
        return mx.array(np.flatnonzero(known), mx.int32), None
    offsets, rows = backend.group_by(mx.stop_gradient(mask).astype(mx.int32) - 1, 1)
    return mx.stop_gradient(rows), mx.stop_gradient(offsets[1:])


def gather_filled(feats: mx.array, rows: mx.array, fill: float) -> mx.array:
    """``feats[rows]``, with ``fill`` where a row is −1."""
    gathered = backend.gather_rows(feats, rows)
    return backend.mask_rows(gathered, rows >= 0, fill) if fill else gathered


class Merged:
    """The distinct ones among ``rows``, in first-seen order, and padded to any ``capacity``.

    Attributes:
        geometry: Those rows.
        first_rows: Where each first occurs; −1 in padding.
        inverse: Each input row's number among them; −1 where masked out.
    """

    def __init__(
        self,
        rows: mx.array,
        mask: mx.array | None = None,
        *,
        may_pad: bool = False,
        capacity: int | None = None,
    ) -> None:
        first_rows, self.inverse, count = backend.unique_rows(rows, mask)
        backend.settle(first_rows, self.inverse, count)
        if capacity is None:
            self.geometry = Geometry.of_distinct(rows, count, first_rows, may_pad=may_pad)
        else:
            first_rows, count = fitted(first_rows, count, capacity)
            self.geometry = Geometry.of_fitted(rows, count, first_rows)
            self.inverse = mx.where(self.inverse < count, self.inverse, -1)
        self.first_rows = self.geometry.cleared(first_rows[: self.geometry.capacity], -1)
        backend.settle(self.first_rows, self.inverse)
        self._segments: backend.Segments | None = None

    @classmethod
    def of_unique(cls, rows: mx.array) -> "Merged":
        """For traced rows that cannot shrink, and so must not repeat."""
        merged, geometry = cls.__new__(cls), Geometry.of_coords(rows)
        geometry.require_distinct()
        merged.geometry, merged._segments = geometry, None
        merged.first_rows = merged.inverse = mx.arange(geometry.capacity, dtype=mx.int32)
        return merged

    @property
    def segments(self) -> backend.Segments:
        """The input rows of each distinct row."""
        if self._segments is None:
            self._segments = backend.segments_from_keys(self.inverse, self.geometry.capacity)
        return self._segments

    def reduce(self, feats: mx.array, how: Merge, name: str = "reduction") -> mx.array:
        """One row of features for each distinct row."""
        require_choice(how, get_args(Merge), name)
        if how == "first":
            return backend.gather_rows(feats, self.first_rows)
        require_float(feats)
        return backend.segment_reduce(feats, self.segments, how)


def rows_in(source: Geometry, target: Geometry) -> mx.array:
    """For each row of ``target``, the equal row of ``source``; −1 for none and for padding."""
    source.require_distinct()
    if source is target:
        return target.cleared(mx.arange(target.capacity, dtype=mx.int32), -1)
    return target.cleared(backend.lookup_rows(source.index, target.rows), -1)


def united(*sides: Geometry) -> Geometry:
    """The active rows of all sides, in first-seen order."""
    active = mx.concatenate([side.active_mask() for side in sides])
    rows, may_pad = mx.concatenate([side.rows for side in sides]), any(s.may_pad for s in sides)
    return Merged(rows, active, may_pad=may_pad).geometry


def joined(lhs: Geometry, rhs: Geometry, join: Join) -> tuple[Geometry, mx.array, mx.array]:
    """The rows of the join, and each one's row on either side."""
    require_choice(join, get_args(Join), "join")
    lhs.require_ndim(rhs, "lhs", "rhs")
    if join == "outer":
        result = united(lhs, rhs)
    elif join == "inner":
        result = Merged(
            lhs.rows, rows_in(rhs, lhs) >= 0, may_pad=lhs.may_pad or rhs.may_pad
        ).geometry
    else:
        result = (lhs if join == "left" else rhs).coarsened((1,) * lhs.ndim)
    return result, rows_in(lhs, result), rows_in(rhs, result)
