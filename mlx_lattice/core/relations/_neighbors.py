"""Each query's nearest rows, as a caller sees them."""

import math
import numbers
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.core._checks import require_array
from mlx_lattice.core._records import check_vector
from mlx_lattice.core.relations._kernel import Frozen, or_zeros, shortcut
from mlx_lattice.core.relations._parts import NeighborEdges, checked_size
from mlx_lattice.core.types import INT32_MAX


class NeighborRelation(Frozen):
    """Each query's neighbours, sorted by distance and then by source row.

    Attributes:
        edges: The `NeighborEdges`, padded only where ``mx.compile`` traces the coordinates.
        distances: For each edge, the squared distance in cells.
        row_offsets: Query ``q`` has the edges ``row_offsets[q]:row_offsets[q + 1]``.
        counts: ``[edges, active queries]``.
        n_query_capacity: The query rows, padding included.
        n_source_capacity: The source rows, padding included.
    """

    edges: NeighborEdges
    distances: mx.array
    row_offsets: mx.array
    counts: mx.array
    n_query_capacity: int | None
    n_source_capacity: int | None
    _ball: tuple[int, int] | None = None

    def __init__(
        self,
        query_rows: mx.array,
        source_rows: mx.array,
        neighbor_ids: mx.array,
        distances: mx.array,
        *,
        row_offsets: mx.array | None = None,
        counts: mx.array | None = None,
        n_query_capacity: int | None = None,
        n_source_capacity: int | None = None,
        max_neighbors: int | None = None,
    ) -> None:
        listed = NeighborEdges(query_rows, source_rows, neighbor_ids)
        require_array(distances, "distances")
        if distances.shape != (listed.capacity,) or not mx.issubdtype(distances.dtype, mx.floating):
            raise ValueError(
                f"distances must be a float vector with the same row count as the edges, "
                f"{listed.capacity}; got {distances.dtype} with shape {distances.shape}."
            )
        counts = mx.array([listed.capacity, 0]) if counts is None else counts
        check_vector(counts, 2, "counts")
        n_queries = checked_size(n_query_capacity, "n_query_capacity")
        vars(self).update(
            edges=listed,
            distances=distances,
            row_offsets=or_zeros(row_offsets, (n_queries or 0) + 1, "row_offsets"),
            counts=counts,
            n_query_capacity=n_queries,
            n_source_capacity=checked_size(n_source_capacity, "n_source_capacity"),
        )
        if max_neighbors is not None:
            vars(self)["max_neighbors"] = positive_count(max_neighbors, "max_neighbors")

    def __repr__(self) -> str:
        return (
            f"NeighborRelation(n_query_capacity={self.n_query_capacity}, "
            f"n_source_capacity={self.n_source_capacity}, edge_capacity={self.edge_capacity})"
        )

    @cached_property
    def max_neighbors(self) -> int | None:
        """``k``, the cap, or else the number of cells within the radius, up to 2³¹ − 1."""
        return self._ball and cells_in_ball(*self._ball)

    @property
    def edge_count(self) -> mx.array:
        """``(1,)``: the number of edges."""
        return self.counts[:1]

    @property
    def query_count(self) -> mx.array:
        """``(1,)``: the number of active queries."""
        return self.counts[1:]

    edge_capacity = shortcut("edges.capacity")


def positive_count(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be positive, and an int; got {value!r}.")
    return int(value)


def cells_in_ball(ndim: int, reach: int) -> int:
    # The cells' unit cubes cover the ball that is smaller by half their diagonal.
    inner = max(math.sqrt(reach) - math.sqrt(ndim) / 2, 1e-9)
    if ndim * math.log(inner * math.sqrt(math.pi)) - math.lgamma(ndim / 2 + 1) > math.log(2**31):
        return INT32_MAX
    if ndim == 1:
        return min(2 * math.isqrt(reach) + 1, INT32_MAX)
    # Axis by axis: what may be left of the squared radius, and in how many ways.
    steps = np.arange(math.isqrt(reach) + 1)
    left, ways = np.array([reach]), np.ones(1)
    for _ in range(ndim - 1):
        after = left[:, None] - steps**2
        weights = ways[:, None] * np.where(steps, 2, 1)
        left, groups = np.unique(after[after >= 0], return_inverse=True)
        ways = np.bincount(groups, weights[after >= 0]).astype(np.float64)
    return int(min((ways * (2 * np.floor(np.sqrt(left)) + 1)).sum(), INT32_MAX))
