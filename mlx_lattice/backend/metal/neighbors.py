"""Nearest neighbours, by the tree and the shaders of ``neighbors.metal``.

A query usually meets a few leaves, but one at the centre of a sphere of points meets them all, and
macOS ends long commands. So each thread has an allowance of memory accesses, and a launch has as
many threads as can all spend theirs. Queries that run out go again with more, and at last to the
reference, which sorts their distances in parallel.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, ceil_div
from mlx_lattice.backend.mlx_internals import guarded, read_back, settle
from mlx_lattice.backend.primitives.edges import offsets_of
from mlx_lattice.backend.primitives.morton import curve_order
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.structures import Neighbors, NeighborSearch, RowIndex

_COUNT = Shader("neighbors", "count_neighbors")
_NEAREST = Shader("neighbors", "nearest_neighbors")

_LEAF = 16
_NO_BOUND = 2**31 - 1
# About twice the most that a query among evenly spread points takes, besides the work on its heap.
_LEAST_ALLOWANCE = 1 << 16
_GROWTH = 8
_TOO_LONG = (
    "A query is about equally far from so many points that a GPU would take too long over it. "
    "Search outside mx.compile and mx.vmap, where such queries are handled apart."
)


def _points(index: RowIndex) -> mx.array:
    """The rows with their numbers appended: the active ones along the curve, then the padding."""
    order = curve_order(index.rows)
    if index.mask is not None:
        order = order[mx.argsort((~index.mask[order]).astype(mx.int32))]
    return mx.concatenate([index.rows[order], order[:, None]], axis=1)


def _boxes(index: RowIndex) -> mx.array:
    points = index.cached(_points)
    # With the upper bounds complemented, merging boxes is one minimum.
    bounds = mx.concatenate([points, ~points], axis=1)
    if index.mask is not None:
        bounds = mx.where(index.mask[:, None], bounds, _NO_BOUND)
    n_leaves = 1 << (ceil_div(len(index), _LEAF) - 1).bit_length()
    filler = [(0, n_leaves * _LEAF - len(index)), (0, 0)]
    bounds = mx.pad(bounds, filler, constant_values=_NO_BOUND)
    levels = [bounds.reshape(n_leaves, _LEAF, -1).min(axis=1)]
    while levels[-1].shape[0] > 1:
        levels.append(mx.minimum(levels[-1][::2], levels[-1][1::2]))
    # There is no node 0.
    return mx.concatenate([levels[-1], *reversed(levels)])


def _arguments(search: NeighborSearch, points: mx.array, allowance: int) -> dict[str, Any]:
    """What both shaders take, to search for some of the queries' `_points`."""
    source, queries = sides = search.source, search.queries
    boxes = source.cached(_boxes)
    active = mx.concatenate([mx.array([len(s)]) if s.count is None else s.count for s in sides])
    # A traced count was never checked.
    active = mx.minimum(active, mx.array([len(source), len(queries)]))
    reach = np.frombuffer(search.reach.to_bytes(12, "big"), ">i4")
    return {
        "inputs": [source.cached(_points), boxes, points, active],
        "sizes": [boxes.shape[0] // 2, *reach, allowance],
        "template": {"WIDTH": source.rows.shape[1] + 1, "LEAF": _LEAF},
        "threads": (len(points),),
    }


def _is_traced(search: NeighborSearch) -> bool:
    return search.source.traced or search.queries.traced


def _sifting(size: int) -> int:
    """No more accesses than this put one key through a heap of ``size``."""
    return 6 * size.bit_length() + 12


def _usual_need(size: int) -> int:
    return _LEAST_ALLOWANCE + 16 * size * _sifting(size)


def _worst_need(search: NeighborSearch, size: int) -> int:
    """What a query takes if it meets every node, and every point enters its heap of ``size``."""
    n_points = len(search.source.cached(_boxes)) // 2 * _LEAF
    return (n_points + size + 2 * _LEAF) * (2 * search.source.rows.shape[1] + 2 + _sifting(size))


class _Rounds:
    """Deals the queries out to launches, again and again, until none gives up.

    Attributes:
        left: The `_points` of the queries that are still to do.
        failed: If the search is traced, and so gets one round: whether any may have given up.
    """

    def __init__(self, search: NeighborSearch, usual_size: int, largest_size: int) -> None:
        self.left: mx.array = search.queries.cached(_points)
        self.failed: mx.array | None = None
        self._is_traced, self._worst = _is_traced(search), _worst_need(search, largest_size)
        self._most = min(self._worst, schedule.MAX_ACCESSES_PER_THREAD)
        self._least = self._most if self._is_traced else _usual_need(usual_size)
        self._gave_up: list[mx.array] = []

    def __iter__(self) -> Iterator[tuple[mx.array, int]]:
        """Each launch's points and allowance. The caller must `report` on each."""
        allowance, least = 0, self._least
        while len(self.left) and allowance < self._most:
            affordable = schedule.MAX_WORK_PER_LAUNCH // (2 * schedule.ACCESS_COST * len(self.left))
            allowance = min(max(least, affordable), self._most)
            for span in schedule.launch_ranges(len(self.left), allowance * schedule.ACCESS_COST):
                yield self.left[span.start : span.stop], allowance
            self.left, self._gave_up = self._unfinished(allowance), []
            least = allowance * _GROWTH

    def report(self, gave_up: mx.array) -> None:
        # MLX would put dozens of launches into one command, whose time is what macOS limits.
        if not self._is_traced and (self._gave_up or len(gave_up) < len(self.left)):
            settle(gave_up)
        self._gave_up.append(gave_up)

    def _unfinished(self, allowance: int) -> mx.array:
        if allowance < self._worst:
            flags = mx.concatenate(self._gave_up)
            if (known := read_back(flags)) is not None:
                return self.left[mx.array(np.flatnonzero(known).astype(np.int32))]
            self.failed = flags.any()
        return self.left[:0]

    def checked(self, result: mx.array) -> mx.array:
        return result if self.failed is None else guarded(result, self.failed, _TOO_LONG)


def _narrowed(search: NeighborSearch, points: mx.array) -> NeighborSearch:
    return search._replace(queries=RowIndex(points[:, :-1]))


def _count_neighbors(search: NeighborSearch) -> mx.array:
    counts, rounds = mx.zeros((len(search.queries),), mx.int32), _Rounds(search, 0, 0)
    for points, allowance in rounds:
        arguments = _arguments(search, points, allowance)
        arguments["sizes"].append(search.limit)
        (found,) = _COUNT(**arguments, outputs=[((len(points),), mx.int32)])
        rounds.report(found < 0)
        counts[points[:, -1]] = mx.maximum(found, 0)
    if len(rounds.left):
        counts[rounds.left[:, -1]] = REFERENCE.count_neighbors(_narrowed(search, rounds.left))
    return rounds.checked(counts)


def count_neighbors(search: NeighborSearch) -> mx.array:
    width = search.source.rows.shape[1]
    return trusted("count_neighbors", (_COUNT,), _count_neighbors, width=width)(search)


def _own_list(
    search: NeighborSearch, offsets: mx.array, rows: mx.array, capacity: int
) -> tuple[mx.array, int]:
    """The offsets and the capacity of a list of the neighbours of only these queries."""
    own = offsets_of(offsets[rows + 1] - offsets[rows])
    total = read_back(own[-1])
    return own, max(min(capacity, len(rows) * search.limit) if total is None else int(total), 1)


def _merged(parts: list[Neighbors], offsets: mx.array, capacity: int) -> Neighbors:
    """Lists of some of the queries as one. An entry that was never written has rank −1."""
    joined = Neighbors(*map(mx.concatenate, map(list, zip(*parts, strict=True))))
    starts = offsets[mx.maximum(joined.query_rows, 0)]
    places = mx.where(joined.ranks < 0, capacity, starts + joined.ranks)
    whole = [mx.zeros((capacity + 1,), values.dtype) for values in joined]
    for column, values in zip(whole, joined, strict=True):
        column[places] = values
    return Neighbors(*(column[:-1] for column in whole))


def _nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    n_queries = len(search.queries)
    if _is_traced(search) and _usual_need(search.limit) > schedule.MAX_ACCESSES_PER_THREAD:
        return REFERENCE.nearest_neighbors(search, offsets, capacity)
    rounds = _Rounds(search, ceil_div(capacity, n_queries), min(search.limit, capacity))
    parts: list[Neighbors] = []
    is_in_place = False
    for points, allowance in rounds:
        rows = points[:, -1]
        if is_in_place := len(points) == n_queries and not parts:
            bounds, size = [offsets[rows], offsets[rows + 1]], capacity
        else:
            own, size = _own_list(search, offsets, rows, capacity)
            bounds = [own[:-1], own[1:]]
        arguments = _arguments(search, points, allowance)
        arguments["inputs"] += bounds
        outputs = [((size,), dtype) for dtype in (mx.int32, mx.int32, mx.int32, mx.float32)]
        others = [(rows.shape, mx.int32), ((size, 2), mx.uint64)]
        *found, gave_up, _ = _NEAREST(**arguments, outputs=outputs + others, fill=-1)
        rounds.report(gave_up)
        parts.append(Neighbors(*found))
    if len(rounds.left):
        rows = rounds.left[:, -1]
        own, size = _own_list(search, offsets, rows, capacity)
        rest = REFERENCE.nearest_neighbors(_narrowed(search, rounds.left), own, size)
        parts.append(rest._replace(query_rows=rows[rest.query_rows]))
    if is_in_place and len(parts) == 1:
        whole = Neighbors(*(mx.maximum(column, 0) for column in parts[0]))
    else:
        whole = _merged(parts, offsets, capacity)
    return Neighbors(*map(rounds.checked, whole))


def nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    width = search.source.rows.shape[1]
    run = trusted("nearest_neighbors", (_NEAREST,), _nearest_neighbors, width=width)
    return run(search, offsets, capacity)
