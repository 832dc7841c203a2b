"""Finding each query's nearest rows."""

import math
import numbers
from fractions import Fraction

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.primitives import edges
from mlx_lattice.backend.structures import Neighbors, NeighborSearch
from mlx_lattice.engine.checks import INT32_MAX, check_fits
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.padding import require_declared

_MAX_AXES = 64
_BYTES_PER_EDGE = 16


def reach_of(radius: float, ndim: int) -> int:
    """The largest squared distance within ``radius``. A rounded root, as of 3, keeps its square."""
    if not (isinstance(radius, numbers.Real) and radius >= 0):
        raise ValueError(f"radius must be non-negative, got {radius!r}.")
    radius = float(min(radius, ndim * 2**32))
    reach = math.floor(Fraction(radius) ** 2)
    return reach + (reach < 2**48 and math.sqrt(reach + 1) <= radius)


def cells_in_ball(ndim: int, reach: int) -> int:
    """How many cells lie within a squared distance of one, up to ``INT32_MAX``."""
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


def nearest_rows(
    source: Geometry, queries: Geometry, reach: int, limit: int | None
) -> tuple[mx.array, Neighbors]:
    """Up to ``limit`` sources within a squared distance of each query, and their CSR offsets."""
    source.require_ndim(queries, "source", "query")
    if source.ndim > _MAX_AXES:
        raise ValueError(
            f"source has {source.ndim} spatial axes; a search takes up to {_MAX_AXES}."
        )
    traced = source.traced or queries.traced
    if traced:
        require_declared(source.may_pad or queries.may_pad)
    most = limit or (cells_in_ball(source.ndim, reach) if traced else INT32_MAX)
    search = NeighborSearch(source.index, queries.index, reach, max(min(most, source.capacity), 1))
    counts = edges.count_neighbors(search)
    total = backend.read_back(counts.astype(mx.int64).sum())
    capacity = queries.capacity * min(most, source.capacity) if total is None else int(total)
    what = f"The list of neighbours of {queries.capacity:,} queries"
    check_fits(what, capacity, _BYTES_PER_EDGE, "use a smaller k, radius or max_neighbors")
    offsets = edges.offsets_of(counts)
    return offsets, edges.nearest_neighbors(search, offsets, capacity)
