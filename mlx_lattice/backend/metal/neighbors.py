"""Nearest neighbours, by the tree and the shaders of ``neighbors.metal``."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, ceil_div
from mlx_lattice.backend.primitives.morton import curve_order
from mlx_lattice.backend.structures import Neighbors, NeighborSearch, RowIndex

_COUNT = Shader("neighbors", "count_neighbors")
_NEAREST = Shader("neighbors", "nearest_neighbors")

_LEAF = 16
_NO_BOUND = 2**31 - 1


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


def _arguments(search: NeighborSearch, inputs: list[mx.array], sizes: list[int]) -> dict[str, Any]:
    source, queries = sides = search.source, search.queries
    boxes = source.cached(_boxes)
    active = mx.concatenate([mx.array([len(s)]) if s.count is None else s.count for s in sides])
    # A traced count was never checked.
    active = mx.minimum(active, mx.array([len(source), len(queries)]))
    reach = np.frombuffer(search.reach.to_bytes(12, "big"), ">i4")
    return {
        "inputs": [source.cached(_points), boxes, queries.cached(_points), active, *inputs],
        "sizes": [boxes.shape[0] // 2, *reach, *sizes],
        "template": {"WIDTH": source.rows.shape[1] + 1, "LEAF": _LEAF},
        "threads": (len(queries),),
    }


def _count_neighbors(search: NeighborSearch) -> mx.array:
    outputs = [((len(search.queries),), mx.int32)]
    return _COUNT(**_arguments(search, [], [search.limit]), outputs=outputs)[0]


def count_neighbors(search: NeighborSearch) -> mx.array:
    width = search.source.rows.shape[1]
    return trusted("count_neighbors", (_COUNT,), _count_neighbors, width=width)(search)


def _nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    outputs = [((capacity,), dtype) for dtype in (mx.int32, mx.int32, mx.int32, mx.float32)]
    heaps = ((capacity, 2), mx.uint64)
    *found, _ = _NEAREST(**_arguments(search, [offsets], []), outputs=[*outputs, heaps], fill=0)
    return Neighbors(*found)


def nearest_neighbors(search: NeighborSearch, offsets: mx.array, capacity: int) -> Neighbors:
    width = search.source.rows.shape[1]
    run = trusted("nearest_neighbors", (_NEAREST,), _nearest_neighbors, width=width)
    return run(search, offsets, capacity)
