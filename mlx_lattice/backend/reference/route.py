"""The kernels in plain MLX operations: the specification, and the route for float64."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import search_sorted
from mlx_lattice.backend.reference import attention as attend, neighbors
from mlx_lattice.backend.reference.oracle import matmul
from mlx_lattice.backend.route import Route, Unique
from mlx_lattice.backend.structures import (
    Epilogue,
    KernelMap,
    PackedWeight,
    Reduction,
    RowIndex,
    SearchedLinks,
    Segments,
    Weight,
    accumulator,
)

_GATHERED_ELEMENTS = 1 << 22
_SUMMED_AT_ONCE = 256
_MULTIPLIED_AT_ONCE = 4096


def _widen(values: mx.array) -> mx.array:
    return values.astype(accumulator(values.dtype))


def _take(values: mx.array, rows: mx.array) -> mx.array:
    """``values[rows]``, widened, with zeros where a row is −1."""
    return mx.where((rows >= 0)[..., None], _widen(values[rows]), 0)


def _sum_rows(values: mx.array) -> mx.array:
    """Sum over axis 0 as a tree: MLX's running sum on the CPU drifts over many rows."""
    while values.shape[0] > _SUMMED_AT_ONCE:
        values = mx.pad(values, [(0, -values.shape[0] % _SUMMED_AT_ONCE), (0, 0)])
        values = values.reshape(-1, _SUMMED_AT_ONCE, values.shape[1]).sum(axis=1)
    return values.sum(axis=0)


def _sum_outer_products(left: mx.array, right: mx.array) -> mx.array:
    """``left.T @ right``, summed over the rows as a tree, as `_sum_rows` does."""
    if len(left) <= _MULTIPLIED_AT_ONCE:
        return matmul(left.T, right)
    half = len(left) // 2
    first = _sum_outer_products(left[:half], right[:half])
    return first + _sum_outer_products(left[half:], right[half:])


def _extend(rank: mx.array, column: mx.array) -> mx.array:
    """A key that orders rows by the rank of their earlier columns, then by this one."""
    return rank.astype(mx.int64) * 65536 * 65536 + column.astype(mx.int64)


def _rank_rows(rows: mx.array, mask: mx.array | None) -> tuple[list[mx.array], mx.array, mx.array]:
    """Each column's sorted keys, each row's rank, and the first row of each rank."""
    numbers = mx.arange(rows.shape[0], dtype=mx.int32)
    # Masked rows start from another rank, so they equal no active row and no query.
    rank = mx.zeros_like(numbers) if mask is None else mx.logical_not(mask)
    levels = []
    for axis in range(rows.shape[1]):
        keys = _extend(rank, rows[:, axis])
        levels.append(mx.sort(keys))
        rank = search_sorted(levels[-1], keys)
    return levels, rank, mx.full(numbers.shape, rows.shape[0], mx.int32).at[rank].minimum(numbers)


def _search_levels(index: RowIndex) -> tuple[list[mx.array], mx.array]:
    levels, _, first = _rank_rows(index.rows, index.mask)
    return levels, first


def _gate(cotangent: mx.array, gate: mx.array | None) -> mx.array:
    return _widen(cotangent if gate is None else mx.where(gate > 0, cotangent, 0))


def _centered(values: mx.array, center: mx.array | None) -> mx.array:
    return _widen(values) if center is None else _widen(values) - center


def _finish(total: mx.array, epilogue: Epilogue, dtype: mx.Dtype) -> mx.array:
    if epilogue.bias is not None:
        total = total + epilogue.bias
    if epilogue.center is not None:
        total = total - epilogue.center
    if epilogue.variance is not None and epilogue.eps is not None:
        total = total * mx.rsqrt(epilogue.variance.astype(total.dtype) + epilogue.eps)
    if epilogue.scale is not None:
        total = total * epilogue.scale
    if epilogue.shift is not None:
        total = total + epilogue.shift
    if epilogue.residual is not None:
        total = total + epilogue.residual
    if epilogue.activation == "relu":
        total = mx.where(total <= 0, 0, total)
    elif epilogue.activation == "silu":
        total = total * mx.sigmoid(total)
    return total.astype(dtype)


def _segment_sum(entries: mx.array, segments: Segments) -> mx.array:
    """Sum each segment as a tree, as `_sum_rows` does."""
    owners, n_out, longest = segments.owners, segments.n_out, segments.width or entries.shape[0]
    while longest > _SUMMED_AT_ONCE:
        # Owners ascend, so this numbers the parts of each segment within each run of entries.
        parts = owners + mx.arange(owners.size, dtype=mx.int32) // _SUMMED_AT_ONCE
        count = n_out + 1 + owners.size // _SUMMED_AT_ONCE
        entries = mx.zeros((count, entries.shape[1]), entries.dtype).at[parts].add(entries)
        owners = mx.cummax(mx.zeros((count,), mx.int32).at[parts].maximum(owners))
        longest = longest // _SUMMED_AT_ONCE + 2
    totals = mx.zeros((n_out + 1, entries.shape[1]), entries.dtype)
    return totals.at[owners].add(entries)[:-1]


class ReferenceRoute(Route):
    name = "reference"

    attention_forward = staticmethod(attend.attention_forward)
    attention_gradient = staticmethod(attend.attention_gradient)
    count_neighbors = staticmethod(neighbors.count_neighbors)
    nearest_neighbors = staticmethod(neighbors.nearest_neighbors)

    def unique_rows(self, rows: mx.array, mask: mx.array | None) -> Unique:
        numbers = mx.arange(rows.shape[0], dtype=mx.int32)
        active = mx.ones(numbers.shape, mx.bool_) if mask is None else mask
        _, rank, first = _rank_rows(rows, mask)
        is_first = mx.logical_and(first[rank] == numbers, active)
        position = mx.cumsum(is_first.astype(mx.int32)) - 1
        first_rows = mx.zeros_like(numbers).at[position].maximum(mx.where(is_first, numbers, 0))
        return Unique(first_rows, mx.where(active, position[first[rank]], -1), position[-1:] + 1)

    def lookup_rows(self, index: RowIndex, queries: mx.array) -> mx.array:
        levels, first = index.cached(_search_levels)
        rank = mx.zeros(queries.shape[:1], mx.int32)
        found = mx.array(True)
        for axis, level in enumerate(levels):
            keys = _extend(rank, queries[:, axis])
            rank = mx.minimum(search_sorted(level, keys), len(index) - 1)
            found = mx.logical_and(found, level[rank] == keys)
        return mx.where(found, first[rank], -1)

    def search_table(self, kernel_map: KernelMap) -> mx.array:
        links = kernel_map.links
        assert isinstance(links, SearchedLinks)
        offsets = mx.pad(mx.array(links.offsets, mx.int64), [(0, 0), (1, 0)])
        cells = links.target.rows[:, None] * mx.array((1, *links.stride), mx.int64) + offsets
        valid = (cells == cells.astype(mx.int32)).all(axis=2)
        if links.target.mask is not None:
            valid = mx.logical_and(valid, links.target.mask[:, None])
        found = self.lookup_rows(links.source, cells.flatten(0, 1))
        return mx.where(valid, found.reshape(valid.shape), -1)

    def group_by(self, keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
        keys = mx.where((keys < 0) | (keys >= n_groups), n_groups, keys)
        order = mx.argsort(keys).astype(mx.int32)
        offsets = search_sorted(keys[order], mx.arange(n_groups + 1, dtype=mx.int32))
        return offsets.astype(mx.int32), mx.where(keys[order] < n_groups, order, -1)

    def _gather_taps(
        self, feats: mx.array, kernel_map: KernelMap | None
    ) -> Iterator[tuple[slice, mx.array]]:
        """Runs of taps, each with the ``(n_out, taps, C)`` features that it brings."""
        if kernel_map is None:
            yield slice(None), _widen(feats)[:, None]
            return
        table = self.prepare(kernel_map)
        step = max(1, _GATHERED_ELEMENTS // (kernel_map.n_out * feats.shape[1]))
        for start in range(0, kernel_map.volume, step):
            taps = slice(start, start + step)
            yield taps, _take(feats, table[:, taps])

    def _linked(self, cotangent: mx.array, kernel_map: KernelMap | None) -> mx.array:
        """The cotangent with zeros in rows that have no link, where it may hold NaN."""
        if kernel_map is None:
            return _widen(cotangent)
        has_link = (self.prepare(kernel_map) >= 0).any(axis=1, keepdims=True)
        return mx.where(has_link, _widen(cotangent), 0)

    def gather_gemm(
        self,
        parts: Sequence[mx.array],
        weight: Weight,
        kernel_map: KernelMap | None,
        epilogue: Epilogue,
    ) -> mx.array:
        feats = mx.concatenate(list(parts), axis=1)
        dense = weight.unpack() if isinstance(weight, PackedWeight) else weight
        dense = _widen(dense.astype(feats.dtype))
        total = mx.array(0, dense.dtype)
        for taps, gathered in self._gather_taps(feats, kernel_map):
            total = total + matmul(gathered.flatten(1), dense[:, taps].flatten(1).T)
        return _finish(total, epilogue, feats.dtype)

    def weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None
    ) -> mx.array:
        cotangent, taps = self._linked(cotangent, kernel_map), self._gather_taps(feats, kernel_map)
        runs = [_sum_outer_products(cotangent, run.flatten(1)) for _, run in taps]
        return mx.concatenate(runs, axis=1).reshape(cotangent.shape[1], -1, feats.shape[1])

    def depthwise(
        self, feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None
    ) -> mx.array:
        total = mx.array(0, accumulator(feats.dtype))
        for taps, gathered in self._gather_taps(feats, kernel_map):
            total = total + (gathered * weight[taps]).sum(axis=1)
        return _finish(total, Epilogue(shift=shift), feats.dtype)

    def depthwise_weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
    ) -> mx.array:
        cotangent = self._linked(cotangent, kernel_map)[:, None]
        runs = [
            _sum_rows((run * cotangent).flatten(1))
            for _, run in self._gather_taps(feats, kernel_map)
        ]
        return mx.concatenate(runs).reshape(-1, feats.shape[1])

    def segment_reduce(self, values: mx.array, segments: Segments, mode: Reduction) -> mx.array:
        present = (segments.sources >= 0)[:, None]
        entries = _take(values, segments.sources)
        weights = present.astype(entries.dtype)
        if mode == "max":
            largest = mx.full((segments.n_out + 1, values.shape[1]), -mx.inf, entries.dtype)
            largest = largest.at[segments.owners].maximum(mx.where(present, entries, -mx.inf))[:-1]
            # A scatter may drop NaN, so it travels in a sum.
            poison = _segment_sum(mx.where(mx.isnan(entries), entries, 0), segments)
            result = mx.where(_segment_sum(weights, segments) > 0, largest + poison, 0)
            return result.astype(values.dtype)
        if segments.weights is not None:
            weights = mx.where(present, mx.stop_gradient(segments.weights)[:, None], weights)
        result = _segment_sum(entries * weights, segments)
        if mode == "mean":
            total = _segment_sum(weights, segments)
            result = mx.where(total != 0, result / total, 0)
        return result.astype(values.dtype)

    def segment_match(
        self, values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
    ) -> mx.array:
        sources, owners = segments.sources, mx.minimum(segments.owners, segments.n_out - 1)
        matches = mx.logical_and((sources >= 0)[:, None], values[sources] == wanted[owners])
        carried = mx.array(1, accumulator(values.dtype)) if payload is None else payload[sources]
        return _segment_sum(mx.where(matches, carried, 0), segments)

    def channel_affine(self, values: mx.array, epilogue: Epilogue) -> mx.array:
        return _finish(_widen(values), epilogue, values.dtype)

    def channel_moments(self, values: mx.array) -> tuple[mx.array, mx.array]:
        # Measuring from the first row keeps the sums small, and a constant channel exact.
        origin = mx.stop_gradient(_widen(values[0]))
        moved = _centered(values, origin)
        mean = _sum_rows(moved) / values.shape[0]
        return origin + mean, _sum_rows(mx.square(moved - mean)) / values.shape[0]

    def channel_sums(
        self,
        cotangent: mx.array,
        gate: mx.array | None,
        values: mx.array | None,
        center: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        gated = _gate(cotangent, gate)
        total = _sum_rows(gated)
        if values is None:
            return total, mx.zeros_like(total)
        return total, _sum_rows(gated * _centered(values, center))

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
        total = _gate(cotangent, gate)
        if scale is not None:
            total = total * scale
        if values is not None and slope is not None and shift is not None:
            total = total + _centered(values, center) * slope + shift
        return total.astype(cotangent.dtype)


ROUTE = ReferenceRoute()
