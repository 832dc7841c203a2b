"""Finding each query's nearest rows."""

import math
import numbers
from fractions import Fraction

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend.primitives import edges
from mlx_lattice.backend.structures import NeighborSearch
from mlx_lattice.core._geometry import Geometry
from mlx_lattice.core._limits import check_fits
from mlx_lattice.core.relations._neighbors import NeighborRelation, cells_in_ball, positive_count
from mlx_lattice.core.types import INT32_MAX

_MAX_AXES = 64
_BYTES_PER_EDGE = 16


def _reach(radius: float, ndim: int) -> int:
    """The largest squared distance within ``radius``. A rounded root, as of 3, keeps its square."""
    if not (isinstance(radius, numbers.Real) and radius >= 0):
        raise ValueError(f"radius must be non-negative, got {radius!r}.")
    radius = float(min(radius, ndim * 2**32))
    reach = math.floor(Fraction(radius) ** 2)
    return reach + (reach < 2**48 and math.sqrt(reach + 1) <= radius)


def find_neighbors(
    source: Geometry, queries: Geometry, radius: float, limit: int | None
) -> NeighborRelation:
    """Up to ``limit`` sources within ``radius`` of each query."""
    source.require_ndim(queries, "source", "query")
    if source.ndim > _MAX_AXES:
        raise ValueError(
            f"source has {source.ndim} spatial axes; a search takes up to {_MAX_AXES}."
        )
    limit = None if limit is None else positive_count(limit, "max_neighbors")
    reach, traced = _reach(radius, source.ndim), source.traced or queries.traced
    most = limit or (cells_in_ball(source.ndim, reach) if traced else INT32_MAX)
    search = NeighborSearch(source.index, queries.index, reach, max(min(most, source.capacity), 1))
    counts = edges.count_neighbors(search)
    total = backend.read_back(counts.astype(mx.int64).sum())
    capacity = queries.capacity * min(most, source.capacity) if total is None else int(total)
    what = f"The list of neighbours of {queries.capacity:,} queries"
    check_fits(what, capacity, _BYTES_PER_EDGE, "use a smaller k, radius or max_neighbors")
    offsets = edges.offsets_of(counts)
    relation = NeighborRelation(
        *edges.nearest_neighbors(search, offsets, capacity),
        row_offsets=offsets,
        counts=mx.concatenate([offsets[-1:], queries.exported()[1]]),
        n_query_capacity=queries.capacity,
        n_source_capacity=source.capacity,
        max_neighbors=limit,
    )
    vars(relation)["_ball"] = (source.ndim, reach)
    backend.settle(vars(relation.edges), relation.distances, relation.counts)
    return relation
