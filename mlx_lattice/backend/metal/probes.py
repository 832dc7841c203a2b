"""The tiny cases of the first-use checks. Each function gives arguments for the kernel of its name.

Sizes cross a tile's edge, so that a case takes both the whole and the partial loads.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.tiles import GemmVariant, Tile
from mlx_lattice.backend.reference import neighbors
from mlx_lattice.backend.structures import (
    NO_EPILOGUE,
    Epilogue,
    KernelMap,
    NeighborSearch,
    PackedWeight,
    ParentLinks,
    RowIndex,
    SearchedLinks,
    Segments,
    TableLinks,
)

Cases = Iterator[tuple[Any, ...]]

_CHANNELS = 7
# Operands this large overflow float16 products and sums, which Apple does not promise to widen.
_LARGE = 8192


class _Source:
    """Seeded values that leave MLX's own random state alone."""

    def __init__(self, dtype: mx.Dtype = mx.float32) -> None:
        self.dtype = dtype
        self.rng = np.random.default_rng(0)

    def ints(self, low: int, high: int, *shape: int) -> mx.array:
        return mx.array(self.rng.integers(low, high, shape), mx.int32)

    def floats(self, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return mx.array(self.rng.standard_normal(shape, np.float32)).astype(dtype or self.dtype)

    def vector(self, channels: int = _CHANNELS) -> mx.array:
        return self.floats(channels, dtype=mx.float32)

    def rows(self, width: int) -> np.ndarray:
        """Rows that repeat, on both sides of zero and at the end of the range."""
        rows = self.rng.integers(-2, 2, (20, width))
        rows[:2, -1] = -(2**31), 2**31 - 1
        return rows[self.rng.permutation(45) % 20].astype(np.int32)

    def index(self, rows: np.ndarray) -> RowIndex:
        return RowIndex(mx.array(rows), mx.array([len(rows) - 1], mx.int32))

    def table_map(self, n_rows: int, volume: int) -> KernelMap:
        table = np.stack([self.rng.permutation(n_rows) for _ in range(volume)], axis=1)
        table[self.rng.random(table.shape) < np.linspace(0.3, 0.95, volume)] = -1
        return KernelMap(TableLinks(mx.array(table, mx.int32)), n_rows, n_rows, volume, False)

    def epilogue(self, n_rows: int, channels: int, activation: Any) -> Epilogue:
        scale, shift = self.vector(channels), self.vector(channels)
        return Epilogue(scale, shift, self.floats(n_rows, channels), activation)

    def packed(self, shape: tuple[int, int, int], bits: int, dtype: mx.Dtype) -> PackedWeight:
        out_channels, volume, in_channels = shape
        groups = -(-in_channels // 32)

        def layout(length: int) -> tuple[int, ...]:
            return (1, out_channels, length) if volume == 1 else (volume, length, out_channels)

        words = mx.array(self.rng.integers(0, 2**32, layout(groups * bits), np.uint32))
        scales, biases = (self.floats(*layout(groups), dtype=dtype) for _ in range(2))
        return PackedWeight(words, scales / 2**bits, biases, 32, bits, in_channels, out_channels)

    def segments(self, n_rows: int) -> Segments:
        """Empty and short segments, and one that takes in chunks and a whole run of them."""
        offsets = mx.array([0, 0, 1, 5, 570, 570, 600], mx.int32)
        weights = mx.abs(self.vector(600))
        return Segments(offsets, self.ints(-1, n_rows, 600), weights, n_rows)


def unique_rows(width: int) -> Cases:
    source = _Source()
    yield mx.array(source.rows(width)), source.ints(0, 5, 45) > 0


def lookup_rows(width: int) -> Cases:
    source = _Source()
    rows = source.rows(width)
    yield source.index(rows[:15]), mx.array(rows)


def coarsen() -> Cases:
    source = _Source()
    yield source.index(source.rows(4)), (2, 3, 1)


def search_table(width: int) -> Cases:
    source = _Source()
    rows = source.rows(width)
    step = np.eye(1, width, width - 1, np.int32)
    index = source.index(np.unique(np.concatenate([rows, rows + step]), axis=0))
    offsets = np.arange(-1, 2)[:, None] * step[:, 1:]
    for stride in (1, 2):
        links = SearchedLinks(index, index, offsets, (stride,) * (width - 1))
        yield (KernelMap(links, len(index), len(index), 3, False),)


def inverted_table() -> Cases:
    source = _Source()
    yield (source.table_map(19, 3).T,)
    places = mx.arange(-4, 15, dtype=mx.int32)
    yield (
        KernelMap(ParentLinks(mx.where(places < 0, -1, places >> 2), places & 3), 19, 4, 4, False),
    )


def group_by() -> Cases:
    yield _Source().ints(-1, 12, 40), 10


def count_entries() -> Cases:
    yield (_Source().ints(-1, 3, 11, 37),)


def list_entries() -> Cases:
    for (table,) in count_entries():
        offsets = np.cumsum([0, *(np.asarray(table) >= 0).sum(axis=1)])
        yield table, mx.array(offsets, mx.int32), int(offsets[-1]) + 2


def count_neighbors(width: int) -> Cases:
    source = _Source()
    index = source.index(source.rows(width))
    for reach in (2, 2**70):
        yield (NeighborSearch(index, index, reach, 9),)


def nearest_neighbors(width: int) -> Cases:
    for (search,) in count_neighbors(width):
        offsets = np.cumsum([0, *np.asarray(neighbors.count_neighbors(search))])
        yield search, mx.array(offsets, mx.int32), int(offsets[-1]) + 1


def gather_gemm(variant: GemmVariant) -> Cases:
    dtype, stored, packed, whole, few, tile = variant
    source = _Source(dtype)
    n_rows, out_channels = tile.rows + 3, tile.columns + 3
    widths = (3 + whole,) if few else (4, tile.depth + 3 + whole)
    for volume, bits in ((tile.depth // 4 + 1, 4), (2, 8)) if few else ((3, 4), (1, 8)):
        shape = (out_channels, volume, sum(widths))
        weight: Any = source.floats(*shape, dtype=stored)
        if packed:
            transposed = bits == 8
            weight = source.packed(shape[::-1] if transposed else shape, bits, stored)
            weight = dataclasses.replace(weight, transposed=transposed)
        parts, epilogue = [source.floats(n_rows, width) for width in widths], NO_EPILOGUE
        if bits == 4:
            parts = [part * _LARGE for part in parts]
            epilogue = source.epilogue(n_rows, out_channels, "relu")
            epilogue = epilogue._replace(scale=source.vector(out_channels) / _LARGE)
        yield parts, weight, source.table_map(n_rows, volume) if volume > 1 else None, epilogue


def weight_gradient(dtype: mx.Dtype, whole: bool, tile: Tile) -> Cases:
    source = _Source(dtype)
    feats, cotangent = (source.floats(35, size + 3 + whole) for size in (tile.columns, tile.rows))
    for kernel_map in (source.table_map(35, 3), None):
        yield feats * _LARGE, cotangent * 8, kernel_map


def depthwise(dtype: mx.Dtype) -> Cases:
    source = _Source(dtype)
    feats, weight = source.floats(19, _CHANNELS), source.floats(3, _CHANNELS)
    yield feats, weight, source.table_map(19, 3), source.vector()


def depthwise_weight_gradient(dtype: mx.Dtype) -> Cases:
    source = _Source(dtype)
    yield source.floats(19, _CHANNELS), source.floats(19, _CHANNELS), source.table_map(19, 3)


def segment_reduce(dtype: mx.Dtype) -> Cases:
    source = _Source(dtype)
    for mode in ("sum", "mean", "max"):
        yield source.floats(99, _CHANNELS), source.segments(99), mode


def segment_match(dtype: mx.Dtype) -> Cases:
    source = _Source()
    for payload in (None, source.floats(99, _CHANNELS)):
        values, wanted = (source.ints(0, 3, n, _CHANNELS).astype(dtype) for n in (99, 6))
        yield values, source.segments(99), wanted, payload


def channel_affine(dtype: mx.Dtype) -> Cases:
    source = _Source(dtype)
    for activation in ("relu", "silu"):
        yield (
            source.floats(5, _CHANNELS),
            source.vector(),
            source.epilogue(5, _CHANNELS, activation),
        )


def channel_moments(dtype: mx.Dtype) -> Cases:
    yield (_Source(dtype).floats(600, _CHANNELS) + 3,)


def channel_sums(*dtypes: mx.Dtype) -> Cases:
    source = _Source()
    yield *(source.floats(50, _CHANNELS, dtype=dtype) for dtype in dtypes), source.vector()


def channel_combine(*dtypes: mx.Dtype) -> Cases:
    source = _Source()
    cotangent, gate, values = (source.floats(5, _CHANNELS, dtype=dtype) for dtype in dtypes)
    yield cotangent, gate, source.vector(), values, *(source.vector() for _ in range(3))
