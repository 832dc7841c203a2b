"""Primitives over integer rows. They take empty input too, which routes never see."""

from typing import Any

import mlx.core as mx

from mlx_lattice.backend.route import Coarsened, Reordered, Unique, current_route
from mlx_lattice.backend.structures import KernelMap, ParentLinks, RowIndex


def _ints(length: int, value: int = 0) -> mx.array:
    return mx.full((length,), value, mx.int32)


def unique_rows(rows: mx.array, mask: mx.array | None = None) -> Unique:
    """See `Route.unique_rows`."""
    if not rows.shape[0]:
        return Unique(_ints(0), _ints(0), _ints(1))
    return current_route().unique_rows(rows, mask)


def lookup_rows(index: RowIndex, queries: mx.array) -> mx.array:
    """See `Route.lookup_rows`."""
    if not (len(index) and queries.shape[0]):
        return _ints(queries.shape[0], -1)
    return current_route().lookup_rows(index, queries)


def count_distinct(index: RowIndex) -> mx.array:
    """See `Route.count_distinct`."""
    return current_route().count_distinct(index) if len(index) else _ints(1)


def preferred_order(index: RowIndex) -> Reordered | None:
    """See `Route.preferred_order`. Traced and padded rows keep theirs."""
    is_plain = len(index) and index.count is None and not index.traced
    return current_route().preferred_order(index) if is_plain else None


def coarsen(index: RowIndex, stride: tuple[int, ...]) -> Coarsened:
    """See `Route.coarsen`."""
    if not len(index):
        return Coarsened(index.rows, ParentLinks(_ints(0), _ints(0)), _ints(1))
    return current_route().coarsen(index, stride)


def neighbor_table(kernel_map: KernelMap) -> mx.array:
    """See `Route.neighbor_table`. The table is cached."""
    if not (kernel_map.n_in and kernel_map.n_out):
        return mx.full((kernel_map.n_out, kernel_map.volume), -1, mx.int32)
    return kernel_map.cached(current_route().neighbor_table)


def prepare(kernel_map: KernelMap) -> Any:
    """See `Route.prepare`."""
    return current_route().prepare(kernel_map) if kernel_map.n_in and kernel_map.n_out else ()


def group_by(keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
    """See `Route.group_by`."""
    if not (keys.size and n_groups):
        return _ints(n_groups + 1), _ints(keys.size, -1)
    return current_route().group_by(keys, n_groups)
