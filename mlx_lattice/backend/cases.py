"""Small problems for every kernel of `Route`.

A case is a function that bears its kernel's name. It takes a `Sample` and some sizes, and yields
arguments for the kernel. A shader's first-use check runs it at its default sizes, which are tiny.
``mlx-lattice doctor`` and the tests run it at each of the sizes that its decorator lists.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.comparison import evaluated
from mlx_lattice.backend.reference import as_oracle, neighbors
from mlx_lattice.backend.reference.attention import attention_forward as attended
from mlx_lattice.backend.structures import (
    NO_EPILOGUE,
    Activation,
    Epilogue,
    Groups,
    KernelMap,
    NeighborSearch,
    PackedWeight,
    ParentLinks,
    RowIndex,
    Scoring,
    SearchedLinks,
    Segments,
    TableLinks,
    Weight,
)

INTEGERS = (mx.int32,)
FLOATS = (mx.float32, mx.float16, mx.bfloat16)

# Operands this large overflow float16 products and sums, which Apple does not promise to widen.
_LARGE = 8192

Arguments = Iterator[tuple[Any, ...]]
MapKind = int | str | None
"""The taps of a random table, "submanifold", "strided", "transposed", or None for no map."""


def cube_map(source: RowIndex, target: RowIndex, size: int = 3, stride: int = 1) -> KernelMap:
    """The map of a cubic kernel, with nothing cached."""
    ndim = source.rows.shape[1] - 1
    offsets = np.argwhere(np.ones((size,) * ndim)) - (size - 1) // 2
    links = SearchedLinks(source, target, offsets, (stride,) * ndim)
    return KernelMap(links, len(source), len(target), len(offsets), traced=False)


class Sample:
    """Seeded operands. Two samples give the same values when they are asked in the same order."""

    def __init__(self, dtype: mx.Dtype = mx.float32) -> None:
        self.dtype = dtype
        # NumPy's generator, since MLX's state is the user's.
        self.rng = np.random.default_rng(0)

    def ints(self, low: int, high: int, *shape: int) -> mx.array:
        return mx.array(self.rng.integers(low, high, shape), mx.int32)

    def floats(self, *shape: int, dtype: mx.Dtype | None = None) -> mx.array:
        return mx.array(self.rng.standard_normal(shape, np.float32)).astype(dtype or self.dtype)

    def vector(self, length: int) -> mx.array:
        return self.floats(length, dtype=mx.float32)

    def rows(self, n_rows: int, width: int) -> mx.array:
        """Rows that repeat, on both sides of zero and at the ends of the int32 range."""
        rows = self.rng.integers(-2, 2, (n_rows // 2 + 2, width))
        rows[:2, -1], rows[2::3, 1:] = (-(2**31), 2**31 - 1), rows[2::3, 1:] << 30
        return mx.array(rows[self.rng.permutation(n_rows) % len(rows)], mx.int32)

    def cloud(self, n_rows: int, ndim: int = 3) -> mx.array:
        """Distinct rows of two batch items, which fill about a third of a box around the origin."""
        side = int(np.ceil((n_rows / 0.6) ** (1 / ndim)))
        cells = np.argwhere(np.ones((2, *[side] * ndim))) - [0, *[side // 2] * ndim]
        return mx.array(self.rng.permutation(cells)[:n_rows], mx.int32)

    def kernel_map(self, kind: MapKind, n_rows: int, ndim: int = 3, size: int = 3) -> Any:
        if kind is None:
            return None
        if isinstance(kind, int):
            table = np.stack([self.rng.permutation(n_rows) for _ in range(kind)], axis=1)
            table[self.rng.random(table.shape) < np.linspace(0.3 * (kind < 8), 0.95, kind)] = -1
            return KernelMap(TableLinks(mx.array(table, mx.int32)), n_rows, n_rows, kind, False)
        if kind == "submanifold":
            index = RowIndex(self.cloud(n_rows, ndim))
            return cube_map(index, index, size)
        fine, coarse = self.cloud(n_rows, ndim), self.cloud(n_rows // 2 + 1, ndim)
        strided = cube_map(_padded(fine), RowIndex(coarse), size, stride=2)
        return {"strided": strided, "transposed": strided.T}[kind]

    def epilogue(
        self, n_rows: int, channels: int, activation: Activation, dtype: mx.Dtype | None = None
    ) -> Epilogue:
        """One with every part. ``dtype`` is that of its vectors."""
        scale, shift, center, root, bias = (self.floats(channels, dtype=dtype) for _ in range(5))
        residual = self.floats(n_rows, channels)
        return Epilogue(scale, shift, residual, activation, center, root * root, bias, 0.5)

    def packed(
        self, shape: Sequence[int], bits: int, dtype: mx.Dtype | None = None, group_size: int = 32
    ) -> PackedWeight:
        c_out, volume, c_in = shape
        groups = -(-c_in // group_size)

        def layout(length: int) -> tuple[int, ...]:
            return (1, c_out, length) if volume == 1 else (volume, length, c_out)

        words = self.rng.integers(0, 2**32, layout(groups * group_size * bits // 32), np.uint32)
        scales, biases = (self.floats(*layout(groups), dtype=dtype) for _ in range(2))
        scales = scales / 2**bits
        return PackedWeight(mx.array(words), scales, biases, group_size, bits, c_in, c_out)

    def segments(self, lengths: Sequence[int], n_rows: int, weighted: bool) -> Segments:
        """Segments with skipped entries and spare ones at the end, whose weights are NaN."""
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        sources = np.concatenate([self.rng.integers(-1, n_rows, offsets[-1]), [-1] * 40])
        weights = np.where(sources < 0, np.nan, self.rng.random(sources.size))
        kept = mx.array(weights, mx.float32) if weighted else None
        return Segments(mx.array(offsets), mx.array(sources, mx.int32), kept, n_rows)

    def groups(self, sizes: Sequence[tuple[int, int]], n_rows: int) -> Groups:
        """Groups of so many queries and keys. Keys repeat, and both sides end in spare entries."""
        bounds = np.cumsum([(0, 0), *sizes], axis=0, dtype=np.int32).T
        listed = self.rng.permutation(n_rows), self.rng.integers(0, n_rows, bounds[1, -1])
        queries, keys = (
            Segments(mx.array(at), mx.array([*rows[: at[-1]].tolist(), -1]), None, n_rows)
            for at, rows in zip(bounds, listed, strict=True)
        )
        return Groups(queries, keys, bounds)


def _padded(rows: mx.array) -> RowIndex:
    """The rows, of which the last few are padding."""
    return RowIndex(rows, mx.array([len(rows) - len(rows) // 6], mx.int32))


def _offsets(counts: Any) -> mx.array:
    return mx.array(np.cumsum([0, *np.asarray(counts)]), mx.int32)


class Case(NamedTuple):
    """The problems of one kernel, and the dtypes and sizes at which to try them."""

    arguments: Callable[..., Arguments]
    dtypes: Sequence[mx.Dtype]
    sizes: Sequence[tuple[Any, ...]]


CASES: dict[str, Case] = {}


def _case(dtypes: Sequence[mx.Dtype], *sizes: tuple[Any, ...]) -> Callable[..., None]:
    def register(arguments: Callable[..., Arguments]) -> None:
        CASES[arguments.__name__] = Case(arguments, dtypes, sizes)

    return register


def solve(
    function: Callable[..., Any], kernel: str, dtype: mx.Dtype, *sizes: Any, **named: Any
) -> list[mx.array]:
    """The arrays that ``function``, in the place of ``kernel``, makes of that kernel's case."""
    problems = CASES[kernel].arguments(Sample(dtype), *sizes, **named)
    return evaluated([function(*arguments) for arguments in problems])


# One row is short enough for Metal's constant address space, and the others cross a tile's edge.
@_case(INTEGERS, (1, 4), (700, 4), (300, 3))
def unique_rows(sample: Sample, n_rows: int = 45, width: int = 4) -> Arguments:
    for mask in (None, sample.ints(0, 5, n_rows) > 0):
        yield sample.rows(n_rows, width), mask


@_case(INTEGERS, (1, 4), (300, 4))
def lookup_rows(sample: Sample, n_rows: int = 45, width: int = 4) -> Arguments:
    rows = sample.rows(n_rows, width)
    yield _padded(rows[: n_rows // 3 + 1]), rows[::-1]


@_case(INTEGERS, (300, 4))
def count_distinct(sample: Sample, n_rows: int = 45, width: int = 4) -> Arguments:
    for index in (RowIndex, _padded):
        yield (index(sample.rows(n_rows, width)),)


@_case(INTEGERS, (150, (2, 2, 2)), (150, (1, 3, 2)))
def coarsen(sample: Sample, n_rows: int = 45, stride: tuple[int, ...] = (2, 3, 1)) -> Arguments:
    yield _padded(mx.concatenate([sample.rows(n_rows, 4), sample.cloud(n_rows)])), stride


@_case(INTEGERS, (1, 4, 3), (150, 4, 3))
def search_table(sample: Sample, n_rows: int = 45, width: int = 4, size: int = 0) -> Arguments:
    """Three taps on the last axis, which suit any width, and then cubes if they have a size."""
    rows, step = np.asarray(sample.rows(n_rows, width)), np.eye(1, width, width - 1, np.int32)
    distinct = np.unique(np.concatenate([rows, rows + step]), axis=0)
    index, offsets = _padded(mx.array(sample.rng.permutation(distinct))), np.c_[-1:2] * step[:, 1:]
    for stride in (1, 2):
        links = SearchedLinks(index, index, offsets, (stride,) * (width - 1))
        yield (KernelMap(links, len(index), len(index), 3, False),)
    for kind in ("submanifold", "strided") if size else ():
        yield (sample.kernel_map(kind, n_rows, width - 1, size),)


@_case(INTEGERS, (150, ("submanifold", "strided")))
def neighbor_table(
    sample: Sample, n_rows: int = 19, kinds: Sequence[MapKind] = (), *shape: int
) -> Arguments:
    """The two kinds of links that have to be inverted, and then other maps from both sides."""
    places = sample.rng.permutation(n_rows).astype(np.int32) - 4
    links = ParentLinks(mx.array(places >> 2), mx.array(places & 3))
    merging = KernelMap(links, n_rows, n_rows // 4 + 1, 4, False)
    yield from ((merging,), (merging.T,), (sample.kernel_map(3, n_rows).T,))
    for kind in kinds:
        kernel_map = sample.kernel_map(kind, n_rows, *shape)
        yield from ((kernel_map,), (kernel_map.T,))


@_case(INTEGERS, (7, 2), (3000, 300))
def group_by(sample: Sample, n_keys: int = 40, n_groups: int = 10) -> Arguments:
    yield sample.ints(-2, n_groups + 2, n_keys), n_groups


@_case(INTEGERS, (150, 27))
def count_entries(sample: Sample, n_rows: int = 11, width: int = 37) -> Arguments:
    yield (sample.ints(-1, 3, n_rows, width),)


@_case(INTEGERS, (150, 27))
def list_entries(sample: Sample, n_rows: int = 11, width: int = 37) -> Arguments:
    table = sample.ints(-1, 3, n_rows, width)
    yield table, _offsets((table >= 0).sum(axis=1)), table.size


def _searches(sample: Sample, n_rows: int, width: int, limit: int) -> Iterator[NeighborSearch]:
    index = _padded(sample.rows(n_rows, width))
    near = _padded(sample.ints(-2, 2, n_rows, width))
    yield NeighborSearch(near, near, 2, limit)
    yield NeighborSearch(index, RowIndex(sample.rows(n_rows // 3, width)), 5, limit)
    yield NeighborSearch(index, index, 2**70, limit)


@_case(INTEGERS, (150, 4, 20), (21, 4, 6))
def count_neighbors(sample: Sample, n_rows: int = 45, width: int = 4, limit: int = 9) -> Arguments:
    yield from ((search,) for search in _searches(sample, n_rows, width, limit))


@_case(INTEGERS, (150, 4, 20), (21, 4, 6))
def nearest_neighbors(
    sample: Sample, n_rows: int = 45, width: int = 4, limit: int = 9
) -> Arguments:
    for search in _searches(sample, n_rows, width, limit):
        offsets = _offsets(neighbors.count_neighbors(search))
        yield search, offsets, offsets[-1].item() + 1


@_case(
    FLOATS,
    (150, (3,), 16, ("submanifold", "strided")),
    (150, (19,), 35, ("transposed", "submanifold", "submanifold")),
    (150, (64,), 64, ("submanifold",)),
    (1, (19,), 35, ("submanifold",)),
    (150, (24, 8), 20, (None,)),
    (150, (64,), 24, ("submanifold", 3, "submanifold"), True),
    (150, (24,), 64, (3, 3, None, "submanifold"), True),
)
def gather_gemm(
    sample: Sample,
    n_rows: int,
    widths: Sequence[int],
    c_out: int,
    kinds: Sequence[MapKind],
    packed: bool = False,
    stored: mx.Dtype | None = None,
    vectors: mx.Dtype | None = None,
) -> Arguments:
    """Each map takes the next activation and, if the weight is packed, the next packing.

    ``stored`` is the dtype of the weight, and ``vectors`` that of the epilogue's vectors.
    """
    turns: list[Any] = [("relu", 4, False), (None, 8, True), ("silu", 8, False), (None, 4, True)]
    for kind, (activation, bits, transposed) in zip(kinds, itertools.cycle(turns)):
        kernel_map = sample.kernel_map(kind, n_rows)
        n_in, n_out, volume = _sizes_of(kernel_map, n_rows)
        shape = (c_out, volume, sum(widths))
        weight: Weight = sample.floats(*shape, dtype=stored)
        if packed:
            codes = sample.packed(shape[::-1] if transposed else shape, bits, stored)
            weight = dataclasses.replace(codes, transposed=transposed)
        parts, epilogue = [sample.floats(n_in, width) for width in widths], NO_EPILOGUE
        if activation:
            parts = [part * _LARGE for part in parts]
            epilogue = sample.epilogue(n_out, c_out, activation, vectors)
            large: Any = epilogue.bias
            epilogue = epilogue._replace(bias=large * _LARGE, eps=float(_LARGE**2))
        yield parts, weight, kernel_map, epilogue


def _sizes_of(kernel_map: KernelMap | None, n_rows: int) -> tuple[int, int, int]:
    if kernel_map is None:
        return n_rows, n_rows, 1
    return kernel_map.n_in, kernel_map.n_out, kernel_map.volume


@_case(
    FLOATS,
    (150, 3, 16, ("submanifold",)),
    (150, 19, 35, ("strided",)),
    (150, 64, 64, ("submanifold",)),
    (1500, 40, 35, (None,)),
)
def weight_gradient(
    sample: Sample, n_rows: int, c_in: int, c_out: int, kinds: Sequence[MapKind] = (3, None)
) -> Arguments:
    for kind in kinds:
        kernel_map = sample.kernel_map(kind, n_rows)
        n_in, n_out, _ = _sizes_of(kernel_map, n_rows)
        yield sample.floats(n_in, c_in) * _LARGE, sample.floats(n_out, c_out) * 8, kernel_map


@_case(FLOATS, (150, 5, "submanifold"), (150, 40, "submanifold"))
def depthwise(sample: Sample, n_rows: int = 19, channels: int = 7, kind: MapKind = 3) -> Arguments:
    kernel_map = sample.kernel_map(kind, n_rows)
    feats, weight = (sample.floats(n, channels) for n in (kernel_map.n_in, kernel_map.volume))
    yield feats, weight, kernel_map, sample.vector(channels)


@_case(FLOATS, (150, 5, "submanifold"), (150, 40, "submanifold"))
def depthwise_weight_gradient(
    sample: Sample, n_rows: int = 19, channels: int = 7, kind: MapKind = 3
) -> Arguments:
    kernel_map = sample.kernel_map(kind, n_rows)
    yield *(sample.floats(n, channels) for n in (kernel_map.n_in, kernel_map.n_out)), kernel_map


# Empty and short segments, and one that Metal reduces in chunks and in a whole run of them.
_LENGTHS = (0, 1, 4, 565, 0, 30)
_MANY_LENGTHS = (0, 1, 700, *list(range(9)) * 4)


@_case(FLOATS, (_MANY_LENGTHS, 5, False), (_MANY_LENGTHS, 40, True))
def segment_reduce(
    sample: Sample, lengths: Sequence[int] = _LENGTHS, channels: int = 7, weighted: bool = True
) -> Arguments:
    for mode in ("sum", "mean", "max"):
        yield sample.floats(99, channels), sample.segments(lengths, 99, weighted), mode


@_case(FLOATS, (_MANY_LENGTHS, 5, False), (_MANY_LENGTHS, 40, True))
def segment_match(
    sample: Sample, lengths: Sequence[int] = _LENGTHS, channels: int = 7, weighted: bool = True
) -> Arguments:
    for payload in (None, sample.floats(99, channels, dtype=mx.float32)):
        values, wanted = (
            sample.ints(0, 3, n, channels).astype(sample.dtype) for n in (99, len(lengths))
        )
        yield values, sample.segments(lengths, 99, weighted), wanted, payload


# Groups that lack a side, that share a tile, and that cross the edge of one.
_GROUPS = ((3, 0), (19, 21), (0, 2), (1, 1), (2, 5))
_ATTENTION_SIZES = (
    (((70, 53), *_GROUPS), 16, 16, False),
    (_GROUPS, 5, 19, True),
    (((17, 18), (17, 18), (9, 18)), 64, 64, False),
)


@_case(FLOATS, *_ATTENTION_SIZES)
def attention(
    sample: Sample,
    sizes: Sequence[tuple[int, int]] = _GROUPS,
    width: int = 16,
    value_width: int = 16,
    extras: bool = False,
) -> Arguments:
    """With ``extras`` it has a table of biases, and dropout."""
    n_rows, scoring = sum(n for n, _ in sizes) + 2, Scoring(2, width**-0.5)
    if extras:
        table, cells = sample.floats(15, 2, dtype=mx.float32), sample.ints(-2, 3, n_rows, 3)
        scoring = Scoring(*scoring[:2], table, cells, 0.25, mx.array([7], mx.uint32))
    operands = (sample.floats(n_rows, 2 * each) for each in (width, width, value_width))
    yield *operands, sample.groups(sizes, n_rows), scoring


CASES["attention_forward"] = CASES["attention"]


@_case(FLOATS, *_ATTENTION_SIZES)
def attention_gradient(sample: Sample, *sizes: Any, **named: Any) -> Arguments:
    for problem in CASES["attention"].arguments(sample, *sizes, **named):
        with as_oracle():
            results = attended(*problem)
        yield *problem, results, sample.floats(*results.out.shape)


@_case(FLOATS, (150, 5), (150, 40))
def channel_affine(
    sample: Sample, n_rows: int = 5, channels: int = 7, vectors: mx.Dtype | None = None
) -> Arguments:
    values = sample.floats(n_rows, channels)
    yield values, sample.epilogue(n_rows, channels, "relu", vectors)
    yield values, sample.epilogue(n_rows, channels, "silu", vectors)
    yield values, Epilogue(shift=sample.floats(channels, dtype=vectors), activation="relu")


@_case(FLOATS, (1500, 5), (1500, 40))
def channel_moments(sample: Sample, n_rows: int = 600, channels: int = 7) -> Arguments:
    yield (sample.floats(n_rows, channels) + 10,)


@_case(FLOATS, (1500, 5), (1500, 40))
def channel_sums(
    sample: Sample, n_rows: int = 50, channels: int = 7, others: Sequence[Any] = (None, None)
) -> Arguments:
    """``others`` are the dtypes of the gate and the values."""
    cotangent, gate, values = (sample.floats(n_rows, channels, dtype=d) for d in (None, *others))
    yield cotangent, gate, values, sample.vector(channels)
    yield cotangent, None, None, None


@_case(FLOATS, (150, 5), (150, 40))
def channel_combine(
    sample: Sample, n_rows: int = 5, channels: int = 7, others: Sequence[Any] = (None, None)
) -> Arguments:
    cotangent, gate, values = (sample.floats(n_rows, channels, dtype=d) for d in (None, *others))
    scale, center, slope, shift = (sample.vector(channels) for _ in range(4))
    yield cotangent, gate, scale, values, center, slope, shift
    yield cotangent, gate, None, None, None, None, None


@_case(FLOATS, (150, 21))
def batch_norm_gradient(
    sample: Sample, n_rows: int = 50, channels: int = 7, others: Sequence[Any] = (None, None)
) -> Arguments:
    cotangent, values = (sample.floats(n_rows, channels, dtype=d) for d in (None, others[1]))
    scale, shift, wide = sample.vector(channels), sample.vector(channels), values.astype(mx.float32)
    mean, variance = wide.mean(axis=0), wide.var(axis=0)
    output = mx.maximum((wide - mean) * mx.rsqrt(variance + 0.1) * scale + shift, 0)
    norm = Epilogue(center=mean, variance=variance, eps=0.1)
    yield (
        cotangent,
        output.astype(others[0] or values.dtype),
        values,
        norm._replace(scale=scale, shift=shift),
    )
    yield cotangent, None, values, norm
