"""The kernels of `Route` over the C++ extension.

A sorted order, a hash table or a plan has a size that depends on the data, so it is a C++ object.
A small array, its handle, owns it and stands for it in MLX's graph.
"""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.cpu.extension import native
from mlx_lattice.backend.cpu.shortcuts import SHORTCUTS
from mlx_lattice.backend.primitives.attention import key_entries
from mlx_lattice.backend.route import Coarsened, Reordered, Route, Unique
from mlx_lattice.backend.structures import (
    Attended,
    Entries,
    Epilogue,
    Groups,
    KernelMap,
    Neighbors,
    NeighborSearch,
    PackedWeight,
    ParentLinks,
    Reduction,
    RowIndex,
    Scoring,
    SearchedLinks,
    Segments,
    TableLinks,
    Weight,
)

_HAS_FAST_MATMUL = sys.platform == "darwin"
_NOT_PACKED = (0, 0, False)
_CACHED_BYTES = 4 << 20
# Rows this near to each other share their pages of memory, or the processor's map of pages.
_NEAR_ROWS = 4096


def _hashed(index: RowIndex) -> mx.array:
    return native.hash_rows(index.rows, index.count)


def _sorted(index: RowIndex) -> list[mx.array]:
    """The handle of the rows' order, and the number of distinct rows."""
    return native.sort_rows(index.rows, index.count)


def _preferred_order(index: RowIndex) -> Reordered | None:
    if len(index) < 4 * _NEAR_ROWS:
        return None
    reordered = Reordered(*native.list_order(index.rows, index.cached(_sorted)[0]))
    order = np.asarray(reordered.order)
    jumps = np.abs(order[1::16] - order[:-1:16]) > _NEAR_ROWS
    return reordered if jumps.mean() > 1 / 8 else None


def _tree(index: RowIndex) -> mx.array:
    return native.neighbor_tree(index.rows, index.count)


def _asked(search: NeighborSearch) -> tuple[mx.array, mx.array, mx.array | None, tuple[int, int]]:
    queries = search.queries
    return search.source.cached(_tree), queries.rows, queries.count, divmod(search.reach, 2**64)


def _side(index: RowIndex) -> list[mx.array | None]:
    return [index.rows, index.count, index.cached(_sorted)[0]]


def _build_plan(kernel_map: KernelMap) -> tuple[mx.array, bool]:
    links, n_out = kernel_map.links, kernel_map.n_out
    if isinstance(links, ParentLinks):
        return native.parent_plan(*links, n_out, kernel_map.volume, kernel_map.transposed), False
    if kernel_map.transposed:
        forward, _ = kernel_map.T.cached(_build_plan)
        if isinstance(links, TableLinks):
            return native.transpose_plan(forward, n_out, None), False
        if links.mirrored:
            return forward, True
        return native.transpose_plan(forward, n_out, links.source.cached(_sorted)[0]), False
    if isinstance(links, TableLinks):
        return native.table_plan(links.table), False
    sides = _side(links.source) + _side(links.target)
    return native.search_plan(sides, links.offsets.ravel().tolist(), links.stride), False


def _plan(kernel_map: KernelMap | None) -> tuple[mx.array | None, bool]:
    """The handle of the map's plan, and whether that numbers the taps in reverse."""
    return (None, False) if kernel_map is None else kernel_map.cached(_build_plan)


def _ordered(segments: Segments) -> mx.array:
    assert segments.places is not None
    order = segments.places.cached(_sorted)[0]
    return native.order_segments(segments.offsets, segments.sources, segments.weights, order)


def _layout(segments: Segments, values: mx.array) -> Sequence[mx.array | None]:
    """The segments' arrays, or their ordered copy if the values are too many for the cache."""
    if segments.places is None or segments.places.traced or values.nbytes < _CACHED_BYTES:
        return (segments.offsets, segments.sources, segments.weights, None)
    return (None, None, None, segments.cached(_ordered))


def _attention_operands(groups: Groups, scoring: Scoring) -> list[mx.array | None]:
    queries, keys = groups.queries, groups.keys
    arrays = [queries.offsets, queries.sources, keys.offsets, keys.sources]
    return [*arrays, scoring.table, scoring.cells, scoring.seed]


class CpuRoute(Route):
    name = "cpu"
    shortcuts: ClassVar = SHORTCUTS

    def describe(self) -> dict[str, Any]:
        return {"isa": native.isa(), "threads": native.threads()}

    def unique_rows(self, rows: mx.array, mask: mx.array | None) -> Unique:
        return Unique(*native.unique_rows(rows, mask))

    def lookup_rows(self, index: RowIndex, queries: mx.array) -> mx.array:
        return native.lookup_rows(index.cached(_hashed), index.rows, queries)

    def count_distinct(self, index: RowIndex) -> mx.array:
        return index.cached(_sorted)[1]

    def coarsen(self, index: RowIndex, stride: tuple[int, ...]) -> Coarsened:
        cells, parents, taps, count = native.coarsen(index.rows, index.count, stride)
        return Coarsened(cells, ParentLinks(parents, taps), count)

    def preferred_order(self, index: RowIndex) -> Reordered | None:
        return index.cached(_preferred_order)

    def search_table(self, kernel_map: KernelMap) -> mx.array:
        plan, reverse_taps = kernel_map.cached(_build_plan)
        return native.plan_table(plan, reverse_taps, kernel_map.n_out, kernel_map.volume)

    def neighbor_table(self, kernel_map: KernelMap) -> mx.array:
        links = kernel_map.links
        if kernel_map.transposed or isinstance(links, SearchedLinks | ParentLinks):
            return self.search_table(kernel_map)
        return links.table

    def prepare(self, kernel_map: KernelMap) -> Any:
        return _plan(kernel_map)[0]

    def group_by(self, keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
        offsets, order = native.group_by(keys, n_groups)
        return offsets, order

    def count_entries(self, table: mx.array) -> mx.array:
        return native.count_entries(table)

    def list_entries(self, table: mx.array, offsets: mx.array, capacity: int) -> Entries:
        return Entries(*native.list_entries(table, offsets, capacity))

    def count_neighbors(self, search: NeighborSearch) -> mx.array:
        return native.count_neighbors(*_asked(search), search.limit)

    def nearest_neighbors(
        self, search: NeighborSearch, offsets: mx.array, capacity: int
    ) -> Neighbors:
        return Neighbors(*native.nearest_neighbors(*_asked(search), offsets, capacity))

    def gather_gemm(
        self,
        parts: Sequence[mx.array],
        weight: Weight,
        kernel_map: KernelMap | None,
        epilogue: Epilogue,
    ) -> mx.array:
        n_out = parts[0].shape[0] if kernel_map is None else kernel_map.n_out
        stored: Sequence[mx.array | None]
        if isinstance(weight, PackedWeight):
            axes = (1, 0, 2) if weight.shape[1] == 1 else (2, 0, 1)
            stored = [part.transpose(axes) for part in (weight.words, weight.scales, weight.biases)]
            packing = (weight.bits, weight.group_size, weight.transposed)
        else:
            is_plain = kernel_map is None and len(parts) == 1 and epilogue.is_identity
            if _HAS_FAST_MATMUL and is_plain and parts[0].dtype == weight.dtype == mx.float32:
                return mx.matmul(parts[0], weight[:, 0].T, stream=mx.cpu)
            stored, packing = (weight, None, None), _NOT_PACKED
        plan = _plan(kernel_map)
        return native.gather_gemm(parts, stored, packing, weight.shape, plan, n_out, epilogue)

    def weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None
    ) -> mx.array:
        volume = 1 if kernel_map is None else kernel_map.volume
        return native.weight_gradient(feats, cotangent, _plan(kernel_map), volume)

    def depthwise(
        self, feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None
    ) -> mx.array:
        return native.depthwise(feats, weight, _plan(kernel_map), kernel_map.n_out, shift)

    def depthwise_weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
    ) -> mx.array:
        plan = _plan(kernel_map)
        return native.depthwise_weight_gradient(feats, cotangent, plan, kernel_map.volume)

    def segment_reduce(self, values: mx.array, segments: Segments, mode: Reduction) -> mx.array:
        layout = _layout(segments, values)
        return native.segment_reduce(values, layout, segments.n_out, mode, None, None)

    def segment_match(
        self, values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
    ) -> mx.array:
        layout = _layout(segments, values)
        return native.segment_reduce(values, layout, segments.n_out, "match", wanted, payload)

    def attention_forward(
        self, queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
    ) -> Attended:
        operands = [queries, keys, values, *_attention_operands(groups, scoring)]
        return Attended(*native.attention(operands, scoring.heads, scoring.scale, scoring.dropout))

    def attention_gradient(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        groups: Groups,
        scoring: Scoring,
        attended: Attended,
        cotangent: mx.array,
    ) -> list[mx.array]:
        given = [queries, keys, values, *_attention_operands(groups, scoring), *attended, cotangent]
        found = native.attention_gradient(given, scoring.heads, scoring.scale, scoring.dropout)
        found[1:3] = (self.segment_reduce(each, key_entries(groups), "sum") for each in found[1:3])
        return found

    def channel_affine(self, values: mx.array, epilogue: Epilogue) -> mx.array:
        return native.channel_affine(values, epilogue)

    def channel_moments(self, values: mx.array) -> tuple[mx.array, mx.array]:
        mean, variance = native.channel_moments(values)
        return mean, variance

    def channel_sums(
        self,
        cotangent: mx.array,
        gate: mx.array | None,
        values: mx.array | None,
        center: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        total, weighted = native.channel_sums((cotangent, gate, values, center, *[None] * 4))
        return total, weighted

    def channel_combine(
        self,
        cotangent: mx.array,
        gate: mx.array | None,
        scale: mx.array | None,
        values: mx.array | None,
        center: mx.array | None,
        slope: mx.array | None,
        shift: mx.array | None,
    ) -> mx.array:
        return native.channel_combine((cotangent, gate, values, center, scale, slope, shift, None))

    def batch_norm_gradient(
        self, cotangent: mx.array, gate: mx.array | None, values: mx.array, norm: Epilogue
    ) -> Sequence[mx.array]:
        # The kernel works the gate out again, which is quicker than reading it.
        steps = norm if gate is None else norm._replace(activation="relu")
        return native.batch_norm_gradient(cotangent, values, steps)


ROUTE = CpuRoute()
