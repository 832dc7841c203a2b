"""The reference's neighbour search: sorting exact distances, in plain MLX operations.

Where the rows are known, a k-d tree of the queries, on the host, first rules out the sources that
cannot matter to each block of them. Traced rows are compared with all sources.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import settle
from mlx_lattice.backend.structures import Neighbors, NeighborSearch, RowIndex

_BLOCK = 64
_PAIRS_AT_ONCE = 1 << 20
# The host's float64 distances are rounded, so its bounds are widened.
_SLACK = 1 + 1e-9

_Block = tuple[np.ndarray, np.ndarray]


def _bound(distances: np.ndarray, search: NeighborSearch) -> np.ndarray:
    """Along the last axis, how far a neighbour can be, given upper bounds on all distances."""
    last = min(search.limit, distances.shape[-1]) - 1
    return np.minimum(np.partition(distances, last)[..., last, None], float(search.reach)) * _SLACK


def _split(
    search: NeighborSearch, cells: _Block, queries: np.ndarray, sources: np.ndarray
) -> Iterator[_Block]:
    if not sources.size:
        return
    asked, known = cells[0][:, queries], cells[1][:, sources]
    if queries.size <= min(_BLOCK, max(1, 8 * _PAIRS_AT_ONCE // sources.size)):
        distances = sum(np.square(a[:, None] - k) for a, k in zip(asked, known, strict=True))
        sources = sources[np.any(distances <= _bound(np.asarray(distances), search), axis=0)]
        yield from [(queries, sources)] if sources.size else []
        return
    low, high = asked.min(axis=1, keepdims=True), asked.max(axis=1, keepdims=True)
    nearest = np.square(known - known.clip(low, high)).sum(axis=0)
    farthest = np.square(np.maximum(known - low, high - known)).sum(axis=0)
    sources = sources[nearest <= _bound(farthest, search)]
    for half in np.array_split(queries[np.argsort(asked[np.argmax(high - low)])], 2):
        yield from _split(search, cells, half, sources)


def _items(index: RowIndex) -> dict[int, np.ndarray]:
    """The active rows of each batch item."""
    batches = np.asarray(index.rows)[: None if index.count is None else index.count.item(), 0]
    order = np.argsort(batches, kind="stable")
    values, starts = np.unique(batches[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))


def _blocks(search: NeighborSearch) -> Iterator[_Block]:
    """Queries, each at most once, with sources that include all of their neighbours."""
    source, queries = search.source, search.queries
    if source.traced or queries.traced:
        step = max(1, _PAIRS_AT_ONCE // len(source))
        for start in range(0, len(queries), step):
            yield np.arange(start, min(start + step, len(queries))), np.arange(len(source))
        return
    asked, known = (np.asarray(s.rows)[:, 1:].T.astype(float, "C") for s in (queries, source))
    sources = _items(source)
    for batch, rows in _items(queries).items():
        yield from _split(search, (asked, known), rows, sources.get(batch, rows[:0]))


def _measure(
    search: NeighborSearch, queries: mx.array, sources: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """For each pair: whether it is in reach, and its squared distance as ``high · 2³² + low``."""
    steps = search.queries.rows[queries].T[:, :, None].astype(mx.int64)
    steps = steps - search.source.rows[sources].T[:, None].astype(mx.int64)
    squares = mx.square(mx.abs(steps[1:]).astype(mx.uint64))
    low = squares.astype(mx.uint32).astype(mx.uint64).sum(axis=0)
    high = ((squares >> 32).sum(axis=0) + (low >> 32)).astype(mx.int64)
    low = low.astype(mx.uint32).astype(mx.int64)
    top, rest = (mx.array(np.array(part), mx.int64) for part in divmod(search.reach, 2**32))
    within = (steps[0] == 0) & ((high < top) | ((high == top) & (low <= rest)))
    if search.queries.mask is not None:
        within = mx.logical_and(within, search.queries.mask[queries][:, None])
    if search.source.mask is not None:
        within = mx.logical_and(within, search.source.mask[sources])
    return within, high, low


def _rounded(high: mx.array, low: mx.array) -> mx.array:
    """``high · 2³² + low`` as float32. Where ``low`` is dropped it leaves a sticky bit."""
    huge = (high | (low != 0)).astype(mx.float32) * 2.0**32
    return mx.where(high >> 31, huge, (high << 32 | low).astype(mx.float32))


def _scattered(length: int, places: list[mx.array], values: list[mx.array]) -> mx.array:
    """Zeros but for ``values``; those placed at ``length`` are dropped."""
    result = mx.zeros((length + 1,), values[0].dtype)
    result[mx.concatenate(places)] = mx.concatenate(values)
    return result[:-1]


def count_neighbors(search: NeighborSearch) -> mx.array:
    rows, counts = [mx.array([len(search.queries)])], [mx.array([0])]
    for block in _blocks(search):
        queries, sources = (mx.array(side, mx.int32) for side in block)
        rows.append(queries)
        counts.append(mx.minimum(_measure(search, queries, sources)[0].sum(axis=1), search.limit))
        settle(counts[-1])
    return _scattered(len(search.queries), rows, counts)


def nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    pieces = [[mx.array([capacity]), *[mx.array([0])] * 3, mx.array([0.0])]]
    for block in _blocks(search):
        queries, sources = (mx.array(side, mx.int32) for side in block)
        within, high, low = _measure(search, queries, sources)
        order = mx.argsort((low << 31) + sources, axis=1)
        rest = mx.take_along_axis(mx.where(within, high, 2**62), order, axis=1)
        order = mx.take_along_axis(order, mx.argsort(rest, axis=1)[:, : search.limit], axis=1)
        ranks = mx.arange(order.shape[1], dtype=mx.int32)
        first, end = offsets[queries][:, None], offsets[queries + 1][:, None]
        places = mx.where(ranks < end - first, first + ranks, capacity)
        distances = _rounded(*(mx.take_along_axis(part, order, axis=1) for part in (high, low)))
        found = mx.broadcast_arrays(places, queries[:, None], sources[order], ranks, distances)
        pieces.append([part.flatten() for part in found])
        settle(pieces[-1])
    where, *columns = map(list, zip(*pieces, strict=True))
    return Neighbors(*(_scattered(capacity, where, column) for column in columns))
