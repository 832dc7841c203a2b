"""Primitives that list edges, in CSR form. They take empty input too, which routes never see.

The caller picks the capacity between counting and listing: the total if it can read that back, and
otherwise an upper bound.
"""

import mlx.core as mx

from mlx_lattice.backend.route import current_route
from mlx_lattice.backend.structures import Entries, Neighbors, NeighborSearch


def offsets_of(counts: mx.array) -> mx.array:
    """The CSR offsets of groups of these sizes."""
    return mx.concatenate([mx.zeros((1,), mx.int32), mx.cumsum(counts) if counts.size else counts])


def count_entries(table: mx.array) -> mx.array:
    """See `Route.count_entries`."""
    return (
        current_route().count_entries(table) if table.size else mx.zeros(table.shape[:1], mx.int32)
    )


def list_entries(table: mx.array, offsets: mx.array, capacity: int) -> Entries:
    """See `Route.list_entries`."""
    if not capacity:
        return Entries(*(mx.zeros((0,), mx.int32) for _ in range(3)))
    return current_route().list_entries(table, offsets, capacity)


def count_neighbors(search: NeighborSearch) -> mx.array:
    """See `Route.count_neighbors`."""
    if not (len(search.source) and len(search.queries)):
        return mx.zeros((len(search.queries),), mx.int32)
    return current_route().count_neighbors(search)


def nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    """See `Route.nearest_neighbors`."""
    if not capacity:
        return Neighbors(*(mx.zeros((0,), dtype) for dtype in (*[mx.int32] * 3, mx.float32)))
    return current_route().nearest_neighbors(search, offsets, capacity)
