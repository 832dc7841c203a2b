"""Merging rows that have equal coordinates."""

from typing import Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core._checks import require_choice, require_float
from mlx_lattice.core._geometry import Geometry

Merge = Literal["first", "mean", "sum", "max"]


class Merged:
    """The distinct ones among ``rows``, in first-seen order.

    Attributes:
        geometry: Those rows.
        first_rows: Where each first occurs; −1 in traced padding.
        inverse: Each input row's number among them; −1 where masked out.
    """

    def __init__(self, rows: mx.array, mask: mx.array | None = None) -> None:
        first_rows, self.inverse, count = backend.unique_rows(rows, mask)
        backend.settle(first_rows, self.inverse, count)
        self.geometry = Geometry.of_distinct(rows, count, first_rows)
        self.first_rows = self.geometry.cleared(first_rows[: self.geometry.capacity], -1)
        backend.settle(self.first_rows)
        self._segments: backend.Segments | None = None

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
