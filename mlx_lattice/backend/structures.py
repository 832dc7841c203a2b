"""What the routes compute over: indexed rows, kernel maps, segments, weights and epilogues.

Index arrays are int32, and −1 always means "no row".
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import search_sorted, settle

Activation = Literal["relu", "silu"]
Reduction = Literal["sum", "mean", "max"]

_Value = TypeVar("_Value")
_MISSING: Any = object()


class Cached:
    """Holds what routes derive from an index structure, for as long as that structure lives."""

    traced: bool
    _cache: dict[Hashable, Any]

    def cached(self, build: Callable[..., _Value], *args: Hashable) -> _Value:
        """``build(self, *args)``, computed once and settled.

        Arrays in the result must sit in tuples, lists or dicts, and it must not refer to ``self``:
        a cycle would leave the memory to the cycle collector.
        """
        key = (build, *args)
        value = self._cache.get(key, _MISSING)
        if value is _MISSING:
            value = build(self, *args)
            if not self.traced:
                settle(value)
            self._cache[key] = value
        return value

    def holds(self, build: Callable[..., Any], *args: Hashable) -> bool:
        """Whether that is `cached` already."""
        return (build, *args) in self._cache


class RowIndex(Cached):
    """Integer rows that are searched many times; a route caches its sort or hash table here.

    Attributes:
        rows: ``(N, 1 + D)`` int32, batch first.
        count: ``(1,)`` int32, or None if all rows are active. Rows at or past it are padding:
            they hold anything, and are never found or linked.
    """

    def __init__(self, rows: mx.array, count: mx.array | None = None) -> None:
        self.rows = rows
        self.count = count
        self.traced = not settle(rows, count)
        self._cache = {}

    def __len__(self) -> int:
        return self.rows.shape[0]

    @property
    def mask(self) -> mx.array | None:
        """``(N,)`` bool, true on active rows; None if all are."""
        return None if self.count is None else self.cached(_active_mask)


def _active_mask(index: RowIndex) -> mx.array:
    assert index.count is not None
    return mx.arange(len(index), dtype=mx.int32) < index.count


@dataclass(frozen=True, eq=False)
class SearchedLinks:
    """Tap ``k`` links source row ``i`` to target row ``o`` of the same batch when
    ``source[i] == target[o] * stride + offsets[k]``.

    ``offsets`` is a ``(K, D)`` host array of distinct rows. It and ``stride`` fit int32, but the
    product and sum may not: such a cell is absent, and must not wrap.
    """

    source: RowIndex
    target: RowIndex
    offsets: np.ndarray
    stride: tuple[int, ...]

    @functools.cached_property
    def mirrored(self) -> bool:
        """Whether swapping the sides gives the same links with the taps in reverse order."""
        if self.source is not self.target or set(self.stride) != {1}:
            return False
        return _is_symmetric(self.offsets.astype(np.int64).tobytes(), len(self.offsets))


@functools.lru_cache(maxsize=64)
def _is_symmetric(offset_bytes: bytes, volume: int) -> bool:
    offsets = np.frombuffer(offset_bytes, np.int64).reshape(volume, -1)
    return np.array_equal(offsets, -offsets[::-1])


class ParentLinks(NamedTuple):
    """Source row ``i`` has one link, by ``taps[i]`` to ``parents[i]``, or none if that is −1."""

    parents: mx.array
    taps: mx.array


class TableLinks(NamedTuple):
    """``table[o, k]`` is the source row that tap ``k`` links to target row ``o``."""

    table: mx.array


Links = SearchedLinks | ParentLinks | TableLinks


@dataclass(frozen=True, eq=False)
class KernelMap(Cached):
    """Which input row each kernel tap brings to each output row.

    It states its links and builds nothing: each route derives, and caches, the layout it wants.
    Within a tap no row occurs twice on either side, unless traced coordinates held duplicates,
    where results may be arbitrary but memory must stay safe.

    Attributes:
        links: The definition, from source rows to target rows.
        n_in: Rows read, padding included.
        n_out: Rows written, padding included.
        volume: The number of taps, ``K``.
        transposed: If set, the links' targets are read and their sources written.
    """

    links: Links
    n_in: int
    n_out: int
    volume: int
    traced: bool
    transposed: bool = False
    _cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    _other_cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def T(self) -> KernelMap:
        """The same links and tap numbers with the sides swapped. ``T.T`` shares our cache."""
        return KernelMap(
            self.links,
            self.n_out,
            self.n_in,
            self.volume,
            self.traced,
            not self.transposed,
            self._other_cache,
            self._cache,
        )

    def on_demand(self) -> KernelMap:
        """The same map with what we have cached. What else it builds stays lazy, and its own."""
        caches = dict(self._cache), dict(self._other_cache)
        return KernelMap(
            self.links, self.n_in, self.n_out, self.volume, True, self.transposed, *caches
        )

    def arrays(self) -> list[mx.array | None]:
        """The arrays that define the map."""
        if isinstance(self.links, SearchedLinks):
            source, target = self.links.source, self.links.target
            return [source.rows, source.count, target.rows, target.count]
        return list(self.links)

    def rebuilt(self, arrays: Sequence[Any]) -> KernelMap:
        """The same definition over other values of `arrays`, with nothing cached."""
        links: Links
        if isinstance(self.links, SearchedLinks):
            source = RowIndex(*arrays[:2])
            target = source if self.links.source is self.links.target else RowIndex(*arrays[2:])
            links = dataclasses.replace(self.links, source=source, target=target)
        else:
            links = type(self.links)(*arrays)
        return KernelMap(links, self.n_in, self.n_out, self.volume, True, self.transposed)


class Entries(NamedTuple):
    """The row, column and value of some entries of a table."""

    rows: mx.array
    columns: mx.array
    values: mx.array


class NeighborSearch(NamedTuple):
    """Each active query's nearest active sources of the same batch, by distance and then by row.

    Attributes:
        reach: The largest squared distance, below 2⁹⁴. Distances are compared exactly.
        limit: The most neighbours of one query, at least 1 and within int32.
    """

    source: RowIndex
    queries: RowIndex
    reach: int
    limit: int


class Neighbors(NamedTuple):
    """For each neighbour: its query, itself, its rank there and its float32 squared distance."""

    query_rows: mx.array
    source_rows: mx.array
    ranks: mx.array
    distances: mx.array


class Segments(Cached):
    """Groups of input rows, one group for each output row, in CSR form.

    Attributes:
        offsets: ``(n_out + 1,)``. Output ``s`` owns entries ``offsets[s]:offsets[s + 1]``.
        sources: ``(E,)`` input rows below ``n_in``. An entry of −1 is skipped, and all entries past
            ``offsets[-1]`` are −1.
        weights: ``(E,)`` float32, or None for ones. Those of skipped entries may be anything.
        n_in: The number of input rows.
        width: The length of every segment, if they are known to be equal.
        keys: The segment of each input row, if no row is in two.
        places: Where each output lies, if near outputs share inputs. A route may visit them in that
            order, for speed alone.
    """

    def __init__(
        self,
        offsets: mx.array,
        sources: mx.array,
        weights: mx.array | None,
        n_in: int,
        *,
        width: int | None = None,
        keys: mx.array | None = None,
        places: RowIndex | None = None,
    ) -> None:
        self.offsets = offsets
        self.sources = sources
        self.weights = weights
        self.n_in = n_in
        self.width = width
        self.keys = keys
        self.places = places
        self.traced = not settle(offsets, sources, weights, keys)
        self._cache = {}

    @property
    def n_out(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def owners(self) -> mx.array:
        """``(E,)``: the segment that each entry lies in; ``n_out`` past the last one."""
        entries = mx.arange(self.sources.shape[0], dtype=mx.int32)
        if self.width:
            return entries if self.width == 1 else entries // self.width
        return search_sorted(self.offsets[1:], entries, side="right").astype(mx.int32)

    def arrays(self) -> list[mx.array | None]:
        """The arrays that define the segments."""
        return [self.offsets, self.sources, self.weights, self.keys]

    def rebuilt(self, arrays: Sequence[Any]) -> Segments:
        """The same definition over other values of `arrays`, with nothing cached."""
        offsets, sources, weights, keys = arrays
        return Segments(offsets, sources, weights, self.n_in, width=self.width, keys=keys)


class Groups(Cached):
    """Groups of query rows, each with the key rows that it attends to.

    Attributes:
        queries: The queries of each group, with no skipped entry. No row occurs twice.
        keys: The keys of each group, likewise, except that a row may occur any number of times.
        bounds: ``(2, groups + 1)``: the offsets of both on the host, or None if they are traced.
    """

    def __init__(self, queries: Segments, keys: Segments, bounds: np.ndarray | None) -> None:
        self.queries, self.keys, self.bounds = queries, keys, bounds
        self.traced = queries.traced or keys.traced
        self._cache = {}

    @functools.cached_property
    def shapes(self) -> list[list[int]]:
        """The distinct numbers of queries and keys of the groups that have both; needs `bounds`."""
        assert self.bounds is not None
        sizes = np.diff(self.bounds)
        pairs = np.unique(sizes[0].astype(np.int64) << 32 | sizes[1])
        return [[n, m] for n, m in (divmod(pair, 1 << 32) for pair in pairs.tolist()) if n and m]

    @property
    def is_idle(self) -> bool:
        """Whether it is known that no query meets a key."""
        if self.bounds is None:
            return not (self.queries.sources.size and self.keys.sources.size and self.keys.n_out)
        return not self.shapes

    def arrays(self) -> list[mx.array | None]:
        """The arrays that define the groups."""
        return [*self.queries.arrays(), *self.keys.arrays()]

    def rebuilt(self, arrays: Sequence[Any]) -> Groups:
        """The same definition over other values of `arrays`, with nothing cached."""
        half = len(arrays) // 2
        queries, keys = self.queries.rebuilt(arrays[:half]), self.keys.rebuilt(arrays[half:])
        return Groups(queries, keys, self.bounds)


class Scoring(NamedTuple):
    """How attention weighs a key: by the softmax of ``scale * query · key``, in each head.

    Attributes:
        heads: Head ``h`` has the ``h``-th run of each array's channels.
        table: ``(D * (2 * R + 1), heads)`` float32, or None. For each axis ``a``, a score gains row
            ``a * (2 * R + 1) + R + clip(cells[query, a] - cells[key, a], -R, R)``.
        cells: ``(N, D)`` int32, given with a table. Queries and keys then lie on the same rows.
        dropout: The share of the weights that are zeroed, by a hash of the seed, the head and the
            two rows. The others are divided by ``1 - dropout``.
        seed: ``(1,)`` uint32, given with dropout.
    """

    heads: int
    scale: float
    table: mx.array | None = None
    cells: mx.array | None = None
    dropout: float = 0.0
    seed: mx.array | None = None

    @property
    def threshold(self) -> int:
        """Dropout takes a weight if the top 24 bits of its hash are below this."""
        return int(np.float32(self.dropout) * 2**24)


class Attended(NamedTuple):
    """Attention's result, and ``(N, heads)`` float32 ``log2 Σ exp(score)``, for its gradient."""

    out: mx.array
    log_totals: mx.array


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A ``(C_out, K, C_in)`` weight as unsigned codes: ``value = scale * code + bias``.

    Each ``(tap, output channel)`` has ``P`` words of ``32 / bits`` input channels, lowest bits
    first, and ``G`` groups of ``group_size`` channels; channels past ``in_channels`` are filler.
    A value is computed in float32 and rounded to the dtype of ``scales``.

    Attributes:
        words: uint32, ``(1, C_out, P)`` if ``K == 1`` and otherwise ``(K, P, C_out)``.
        scales: float32, float16 or bfloat16, ``(1, C_out, G)`` or ``(K, G, C_out)`` likewise.
        biases: As ``scales``.
        transposed: If set, it acts as its ``(C_in, K, C_out)`` transpose: the input gradient.
    """

    words: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int
    in_channels: int
    out_channels: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the float weight that it acts as."""
        shape = (self.out_channels, self.words.shape[0], self.in_channels)
        return shape[::-1] if self.transposed else shape

    def unpack(self) -> mx.array:
        """That float weight, in the dtype of ``scales``."""
        words, scales, biases = (
            part.transpose(1, 0, 2) if self.words.shape[0] == 1 else part.transpose(2, 0, 1)
            for part in (self.words, self.scales, self.biases)
        )
        shifts = mx.arange(0, 32, self.bits, dtype=mx.uint32)
        codes = (words[..., None] >> shifts) & ((1 << self.bits) - 1)
        codes = mx.stop_gradient(codes).reshape(*scales.shape, self.group_size).astype(mx.float32)
        values = (codes * scales[..., None] + biases[..., None]).astype(scales.dtype)
        weight = values.flatten(2)[..., : self.in_channels]
        return weight.transpose(2, 1, 0) if self.transposed else weight


Weight = mx.array | PackedWeight


class Epilogue(NamedTuple):
    """What a kernel does to each value before it writes it, in float32 and with one rounding:

    ``activation((value + bias - center) / sqrt(variance + eps) * scale + shift + residual)``

    Each part may be absent. The five vectors are ``(C,)`` arrays of any float dtype, so a layer's
    bias and a batch norm's parameters come as they are stored, and nothing is derived from them.

    Attributes:
        residual: ``(N, C)`` in the result's dtype.
        activation: ``relu`` keeps NaN.
        eps: Given with ``variance``.
    """

    scale: mx.array | None = None
    shift: mx.array | None = None
    residual: mx.array | None = None
    activation: Activation | None = None
    center: mx.array | None = None
    variance: mx.array | None = None
    bias: mx.array | None = None
    eps: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.residual is None and self.activation is None and not self.has_vectors

    @property
    def has_vectors(self) -> bool:
        return not self.scale is self.shift is self.center is self.variance is self.bias is None

    def arrays(self) -> tuple[mx.array | None, ...]:
        """The residual, and then the vectors in the order in which they act."""
        return self.residual, self.bias, self.center, self.variance, self.scale, self.shift

    def rebuilt(self, arrays: Sequence[Any]) -> Epilogue:
        """The same steps over other values of `arrays`."""
        residual, bias, center, variance, scale, shift = arrays
        return Epilogue(scale, shift, residual, self.activation, center, variance, bias, self.eps)


NO_EPILOGUE = Epilogue()


def accumulator(dtype: mx.Dtype) -> mx.Dtype:
    """The dtype in which values of ``dtype`` are summed."""
    return mx.float64 if dtype == mx.float64 else mx.float32
