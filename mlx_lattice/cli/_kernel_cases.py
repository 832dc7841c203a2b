"""Small cases for every kernel that a route provides.

A case takes a route and a `Sample`, and returns arrays that must equal the reference's. Sizes fall
on and beside tile boundaries, and include arrays short enough for Metal's constant address space.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlx_lattice.backend import (
    NO_EPILOGUE,
    Epilogue,
    KernelMap,
    PackedWeight,
    RowIndex,
    SearchedLinks,
    Segments,
)
from mlx_lattice.backend.primitives.edges import offsets_of
from mlx_lattice.backend.route import Route
from mlx_lattice.backend.structures import NeighborSearch
from mlx_lattice.core import SparseTensor
from mlx_lattice.models import MinkUNet

_ROWS = 150
_PADDING = 9
_CHANNELS = (5, 40)
# Input and output channels: few, odd, and whole tiles.
_PRODUCTS = ((3, 16), (19, 35), (64, 64))

Results = Iterator[Any]
Case = Callable[[Route, "Sample"], Results]


def cube_map(source: RowIndex, target: RowIndex, stride: int = 1) -> KernelMap:
    """The map of a 3³ kernel."""
    offsets = np.array(list(product((-1, 0, 1), repeat=3)), np.int32)
    links = SearchedLinks(source, target, offsets, (stride,) * 3)
    return KernelMap(links, len(source), len(target), len(offsets), traced=False)


class Sample:
    """Random inputs. Two samples give the same values when asked in the same order."""

    def __init__(self, dtype: mx.Dtype) -> None:
        self.dtype = dtype
        self._rng = np.random.default_rng(0)

    def reals(self, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return mx.array(self._rng.standard_normal(shape, np.float32)).astype(dtype or self.dtype)

    def vector(self, length: int) -> mx.array:
        return self.reals(length, dtype=mx.float32)

    def integers(self, low: int, high: int, *shape: int) -> mx.array:
        return mx.array(self._rng.integers(low, high, shape, np.int32))

    def index(self, rows: int = _ROWS, padding: int = 0) -> RowIndex:
        """Distinct cells of two batch items, on both sides of zero."""
        cells = self._rng.permutation(np.argwhere(np.ones((2, 6, 6, 6))))[:rows] - (0, 3, 3, 3)
        count = mx.array([rows - padding], mx.int32) if padding else None
        return RowIndex(mx.array(cells.astype(np.int32)), count)

    def submanifold(self, rows: int = _ROWS) -> KernelMap:
        index = self.index(rows)
        return cube_map(index, index)

    def strided(self) -> KernelMap:
        return cube_map(self.index(padding=_PADDING), self.index(70), stride=2)

    def epilogue(self, rows: int, channels: int, activation: Any) -> Epilogue:
        scale, shift = self.vector(channels), self.vector(channels)
        return Epilogue(scale, shift, self.reals(rows, channels), activation)

    def segments(self, weighted: bool) -> Segments:
        """Empty, short and long segments, with some skipped entries."""
        offsets = np.cumsum([0, 0, 1, 700, *self._rng.integers(0, 9, 40)], dtype=np.int32)
        entries = int(offsets[-1])
        weights = mx.abs(self.vector(entries)) if weighted else None
        return Segments(mx.array(offsets), self.integers(-1, _ROWS, entries), weights, _ROWS)


def _unique_rows(route: Route, sample: Sample) -> Results:
    for rows in (1, 700):
        yield route.unique_rows(sample.integers(-2, 2, rows, 4), None)
    yield route.unique_rows(sample.integers(-3, 3, 300, 3) << 29, sample.integers(0, 4, 300) > 0)


def _lookup_rows(route: Route, sample: Sample) -> Results:
    for index in (sample.index(1), sample.index(padding=_PADDING)):
        yield route.lookup_rows(index, sample.index(300).rows)


def _count_distinct(route: Route, sample: Sample) -> Results:
    yield route.count_distinct(RowIndex(sample.integers(-2, 2, 300, 4)))


def _coarsen(route: Route, sample: Sample) -> Results:
    for stride in ((2, 2, 2), (1, 3, 2)):
        rows, links, count = route.coarsen(sample.index(), stride)
        yield mx.where(mx.arange(rows.shape[0])[:, None] < count, rows, 0), links, count


def _search_table(route: Route, sample: Sample) -> Results:
    for kernel_map in (sample.submanifold(1), sample.submanifold(), sample.strided()):
        yield route.search_table(kernel_map)


def _neighbor_table(route: Route, sample: Sample) -> Results:
    yield route.neighbor_table(sample.submanifold().T)
    yield route.neighbor_table(sample.strided().T)
    parents = route.coarsen(sample.index(), (2, 2, 2)).links
    merged = KernelMap(parents, _ROWS, _ROWS, 8, traced=False)
    yield route.neighbor_table(merged), route.neighbor_table(merged.T)


def _group_by(route: Route, sample: Sample) -> Results:
    for entries, groups in ((7, 2), (3000, 300)):
        yield route.group_by(sample.integers(-1, groups + 1, entries), groups)


def _count_entries(route: Route, sample: Sample) -> Results:
    yield route.count_entries(sample.integers(-1, 2, _ROWS, 27))


def _list_entries(route: Route, sample: Sample) -> Results:
    table = sample.integers(-1, 2, _ROWS, 27)
    yield route.list_entries(table, offsets_of(route.count_entries(table)), table.size)


def _searches(sample: Sample) -> Iterator[NeighborSearch]:
    near, far = sample.index(padding=_PADDING), RowIndex(sample.integers(-2, 2, 90, 4) << 30)
    yield NeighborSearch(near, sample.index(7), 5, 20)
    yield NeighborSearch(far, far, 2**70, 6)


def _count_neighbors(route: Route, sample: Sample) -> Results:
    yield from map(route.count_neighbors, _searches(sample))


def _nearest_neighbors(route: Route, sample: Sample) -> Results:
    for search in _searches(sample):
        offsets = offsets_of(route.count_neighbors(search))
        yield route.nearest_neighbors(search, offsets, len(search.queries) * search.limit)


def _gather_gemm(route: Route, sample: Sample) -> Results:
    def convolve(kernel_map: KernelMap, c_in: int, c_out: int, activation: Any = None) -> mx.array:
        feats, weight = sample.reals(kernel_map.n_in, c_in), sample.reals(c_out, 27, c_in)
        fused = sample.epilogue(kernel_map.n_out, c_out, activation) if activation else NO_EPILOGUE
        return route.gather_gemm([feats], weight, kernel_map, fused)

    for channels, activation in zip(_PRODUCTS, ("silu", None, "relu"), strict=True):
        yield convolve(sample.submanifold(), *channels, activation)
    yield convolve(sample.submanifold(1), *_PRODUCTS[1])
    yield convolve(sample.strided().T, *_PRODUCTS[1])
    parts = [sample.reals(_ROWS, 24), sample.reals(_ROWS, 8)]
    yield route.gather_gemm(parts, sample.reals(20, 1, 32), None, NO_EPILOGUE)


def _packed_gather_gemm(route: Route, sample: Sample) -> Results:
    c_in, c_out, group_size = 64, 24, 32
    for bits, transposed in ((4, False), (8, False), (4, True)):
        words = sample.integers(-(2**31), 2**31, 27, c_in * bits // 32, c_out).view(mx.uint32)
        scales, biases = (sample.reals(27, c_in // group_size, c_out) for _ in range(2))
        weight = PackedWeight(words, scales, biases, group_size, bits, c_in, c_out, transposed)
        feats = sample.reals(_ROWS, weight.shape[2])
        yield route.gather_gemm([feats], weight, sample.submanifold(), NO_EPILOGUE)


def _weight_gradient(route: Route, sample: Sample) -> Results:
    maps = (sample.submanifold(), sample.strided(), sample.submanifold())
    for (c_in, c_out), kernel_map in zip(_PRODUCTS, maps, strict=True):
        feats, cotangent = sample.reals(_ROWS, c_in), sample.reals(kernel_map.n_out, c_out)
        yield route.weight_gradient(feats, cotangent, kernel_map)
    yield route.weight_gradient(sample.reals(1500, 40), sample.reals(1500, 35), None)


def _depthwise(route: Route, sample: Sample) -> Results:
    for channels in _CHANNELS:
        feats, weight = sample.reals(_ROWS, channels), sample.reals(27, channels)
        yield route.depthwise(feats, weight, sample.submanifold(), sample.vector(channels))


def _depthwise_weight_gradient(route: Route, sample: Sample) -> Results:
    for channels in _CHANNELS:
        feats, cotangent = sample.reals(_ROWS, channels), sample.reals(_ROWS, channels)
        yield route.depthwise_weight_gradient(feats, cotangent, sample.submanifold())


def _segment_reduce(route: Route, sample: Sample) -> Results:
    for channels, weighted in zip(_CHANNELS, (False, True), strict=True):
        values, segments = sample.reals(_ROWS, channels), sample.segments(weighted)
        for mode in ("sum", "mean", "max"):
            yield route.segment_reduce(values, segments, mode)


def _segment_match(route: Route, sample: Sample) -> Results:
    for channels, carries in zip(_CHANNELS, (False, True), strict=True):
        segments = sample.segments(weighted=False)
        values = sample.integers(0, 3, _ROWS, channels).astype(sample.dtype)
        wanted = sample.integers(0, 3, segments.n_out, channels).astype(sample.dtype)
        payload = sample.reals(_ROWS, channels, dtype=mx.float32) if carries else None
        yield route.segment_match(values, segments, wanted, payload)


def _channel_affine(route: Route, sample: Sample) -> Results:
    for channels, activation in zip(_CHANNELS, ("silu", "relu"), strict=True):
        epilogue = sample.epilogue(_ROWS, channels, activation)
        yield route.channel_affine(sample.reals(_ROWS, channels), sample.vector(channels), epilogue)


def _channel_moments(route: Route, sample: Sample) -> Results:
    for channels in _CHANNELS:
        yield route.channel_moments(sample.reals(1500, channels) + 10)


def _channel_sums(route: Route, sample: Sample) -> Results:
    for channels in _CHANNELS:
        cotangent, gate, values = (sample.reals(1500, channels) for _ in range(3))
        yield route.channel_sums(cotangent, gate, values, sample.vector(channels))
    yield route.channel_sums(cotangent, None, None, None)


def _channel_combine(route: Route, sample: Sample) -> Results:
    for channels in _CHANNELS:
        cotangent, gate, values = (sample.reals(_ROWS, channels) for _ in range(3))
        scale, center, slope, shift = (sample.vector(channels) for _ in range(4))
        yield route.channel_combine(cotangent, gate, scale, values, center, slope, shift)


def small_unet(route: Route, sample: Sample) -> Results:
    """Scores and gradients through the public layers, which find the route by themselves."""
    model = MinkUNet(3, 5, planes=(16, 16), layers=1, stem_channels=8, stem_kernel_size=3)
    model.update(tree_map(lambda p: sample.reals(*p.shape), model.trainable_parameters()))
    x, direction = SparseTensor(sample.index().rows, sample.reals(_ROWS, 3)), sample.reals(_ROWS, 5)
    _, gradients = nn.value_and_grad(model, lambda: (model(x).feats * direction).sum())()
    named: Any = tree_flatten(gradients)
    yield mx.concatenate([gradient.flatten() for _, gradient in named])
    yield model.eval()(x).feats


INTEGER_CASES: dict[str, Case] = {
    "unique_rows": _unique_rows,
    "lookup_rows": _lookup_rows,
    "count_distinct": _count_distinct,
    "coarsen": _coarsen,
    "search_table": _search_table,
    "neighbor_table": _neighbor_table,
    "group_by": _group_by,
    "count_entries": _count_entries,
    "list_entries": _list_entries,
    "count_neighbors": _count_neighbors,
    "nearest_neighbors": _nearest_neighbors,
}

FLOAT_CASES: dict[str, Case] = {
    "gather_gemm": _gather_gemm,
    "gather_gemm, int4 and int8": _packed_gather_gemm,
    "weight_gradient": _weight_gradient,
    "depthwise": _depthwise,
    "depthwise_weight_gradient": _depthwise_weight_gradient,
    "segment_reduce": _segment_reduce,
    "segment_match": _segment_match,
    "channel_affine": _channel_affine,
    "channel_moments": _channel_moments,
    "channel_sums": _channel_sums,
    "channel_combine": _channel_combine,
}
