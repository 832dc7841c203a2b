"""The kernels that a route provides, and the choice of a route.

The kernels are plain forward computations; their gradients are defined once, above the routes.
Callers have checked shapes, dtypes and index ranges, and never pass an empty array or ask for one.
Any array may be a strided, reversed or broadcast view. Features are float32, float16 or bfloat16
(float64 goes to the reference), sums are float32, and the same input gives the same bits on every
run and thread count. No kernel reads a value back, so all of them work under ``mx.compile``.
"""

import contextlib
import functools
import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from math import prod
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from mlx_lattice._util.version import __version__
from mlx_lattice.backend.metal.launch import metal_available
from mlx_lattice.backend.mlx_internals import (
    can_see_graph,
    intended_device,
    require_unforked,
    search_sorted,
)
from mlx_lattice.backend.structures import (
    Attended,
    Entries,
    Epilogue,
    Groups,
    KernelMap,
    Neighbors,
    NeighborSearch,
    ParentLinks,
    Reduction,
    RowIndex,
    Scoring,
    SearchedLinks,
    Segments,
    TableLinks,
    Weight,
)

ROUTE_VARIABLE = "MLX_LATTICE_BACKEND"
ROUTE_NAMES = ("cpu", "metal", "reference")

_chosen: ContextVar[str | None] = ContextVar("route", default=None)


class Unique(NamedTuple):
    """Distinct rows in first-seen order.

    Attributes:
        first_rows: ``(N,)``, where each distinct row first occurs; 0 past ``count``.
        inverse: ``(N,)``, the number of each row among the distinct ones; −1 if masked out.
        count: ``(1,)``.
    """

    first_rows: mx.array
    inverse: mx.array
    count: mx.array  # type: ignore[assignment]


class Coarsened(NamedTuple):
    """The cells ``floor(row / stride)`` in first-seen order.

    Attributes:
        rows: ``(N, 1 + D)``; anything past ``count``.
        links: Each fine row's cell, and its place in it with the last axis fastest.
        count: ``(1,)``.
    """

    rows: mx.array
    links: ParentLinks
    count: mx.array  # type: ignore[assignment]


class Reordered(NamedTuple):
    """The same rows in another order.

    Attributes:
        rows: ``(N, 1 + D)``.
        order: ``(N,)``, the original row that each of them is.
        places: ``(N,)``, the place among them of each original row.
    """

    rows: mx.array
    order: mx.array
    places: mx.array


def place_in_cell(remainders: mx.array, stride: Sequence[int]) -> mx.array:
    """Number ``(N, D)`` positions inside a cell of shape ``stride``, last axis fastest."""
    steps = [prod(stride[axis + 1 :]) for axis in range(len(stride))]
    return (remainders * mx.array(steps, mx.int32)).sum(axis=1).astype(mx.int32)


class Route(ABC):
    """One implementation of the kernels. The methods with a body compose the others."""

    name: str
    shortcuts: ClassVar[Mapping[str, Callable[..., Sequence[mx.array]]]] = {}
    """Optional kernels where MLX's own operations are slow; see `shortcuts.by_shortcut`."""

    def describe(self) -> dict[str, Any]:
        """Facts for `backend_info`, such as the instruction set and the threads."""
        return {}

    @abstractmethod
    def unique_rows(self, rows: mx.array, mask: mx.array | None) -> Unique:
        """The distinct rows of ``(N, W)`` int32 ``rows``, among those where ``mask`` is true."""

    @abstractmethod
    def lookup_rows(self, index: RowIndex, queries: mx.array) -> mx.array:
        """``(Q,)``: the first active row equal to each of the ``(Q, W)`` queries, or −1."""

    def count_distinct(self, index: RowIndex) -> mx.array:
        """``(1,)``: the number of distinct active rows."""
        return self.unique_rows(index.rows, index.mask).count

    def coarsen(self, index: RowIndex, stride: tuple[int, ...]) -> Coarsened:
        """Merge the active rows into cells of shape ``stride``, whose volume fits int32."""
        divisor = mx.array((1, *stride), mx.int32)
        cells = index.rows // divisor
        taps = place_in_cell((index.rows % divisor)[:, 1:], stride)
        first_rows, parents, count = self.unique_rows(cells, index.mask)
        return Coarsened(cells[first_rows], ParentLinks(parents, taps), count)

    def preferred_order(self, index: RowIndex) -> Reordered | None:
        """The rows in an order in which a network runs faster, or None if theirs is as good.

        This may read a value back, so the rows must not be traced.
        """
        return None

    @abstractmethod
    def search_table(self, kernel_map: KernelMap) -> mx.array:
        """`neighbor_table` of a map that has `SearchedLinks` and is not transposed."""

    def neighbor_table(self, kernel_map: KernelMap) -> mx.array:
        """``(n_out, K)``: the input row that each tap brings to each output row, or −1."""
        links, taps = kernel_map.links, mx.arange(kernel_map.volume, dtype=mx.int32)
        if isinstance(links, ParentLinks):
            if kernel_map.transposed:
                return mx.where(links.taps[:, None] == taps, links.parents[:, None], -1)
            return _scatter_table(links.parents[:, None], links.taps[:, None], kernel_map)
        if not kernel_map.transposed:
            return links.table if isinstance(links, TableLinks) else self.search_table(kernel_map)
        forward = kernel_map.T.cached(self.neighbor_table)
        if isinstance(links, SearchedLinks) and links.mirrored:
            return forward[:, ::-1]
        return _scatter_table(forward, taps[None], kernel_map)

    def prepare(self, kernel_map: KernelMap) -> Any:
        """Build, cache and return the arrays that `gather_gemm` needs for this map."""
        return kernel_map.cached(self.neighbor_table)

    @abstractmethod
    def group_by(self, keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
        """Sort positions by their ``(E,)`` keys, stably, dropping keys outside ``0..n_groups-1``.

        Returns:
            ``(n_groups + 1,)`` CSR offsets, and the ``(E,)`` positions, −1 past the last offset.
        """

    def count_entries(self, table: mx.array) -> mx.array:
        """``(N,)``: how many entries in each row of an ``(N, K)`` int32 table are not −1."""
        return (table >= 0).sum(axis=1)

    def list_entries(self, table: mx.array, offsets: mx.array, capacity: int) -> Entries:
        """Those entries in order, then zeros up to ``capacity``. ``offsets`` sums the counts."""
        values, numbers = table.flatten(), mx.arange(capacity, dtype=mx.int32)
        seen = mx.cumsum((values >= 0).astype(mx.int32))
        used = numbers < offsets[-1]
        places = search_sorted(seen, numbers, side="right").astype(mx.int32) * used
        return Entries(places // table.shape[1], places % table.shape[1], values[places] * used)

    @abstractmethod
    def count_neighbors(self, search: NeighborSearch) -> mx.array:
        """``(Q,)``: the number of neighbours of each query."""

    @abstractmethod
    def nearest_neighbors(
        self, search: NeighborSearch, offsets: mx.array, capacity: int
    ) -> Neighbors:
        """Those neighbours in order, then zeros up to ``capacity``. ``offsets`` sums the counts."""

    @abstractmethod
    def gather_gemm(
        self,
        parts: Sequence[mx.array],
        weight: Weight,
        kernel_map: KernelMap | None,
        epilogue: Epilogue,
    ) -> mx.array:
        """``out[o] = epilogue(Σ over links (i, o, k) of weight[:, k] @ feats[i])``.

        Args:
            parts: One or more ``(n_in, C_p)`` arrays of one dtype, which is the result's. ``feats``
                is their concatenation along the channels. A row with no link may hold NaN.
            weight: ``(C_out, K, C_in)`` of any float dtype, or packed. Its values are rounded to
                the features' dtype before use.
            kernel_map: None links each row to itself, with ``K == 1``.
            epilogue: Also applied to rows that have no link.
        """

    @abstractmethod
    def weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None
    ) -> mx.array:
        """``(C_out, K, C_in)`` float32: ``Σ over links (i, o, k) of cotangent[o] ⊗ feats[i]``."""

    @abstractmethod
    def depthwise(
        self, feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None
    ) -> mx.array:
        """``out[o] = shift + Σ over links (i, o, k) of weight[k] * feats[i]``.

        ``weight`` is ``(K, C)`` in the features' dtype, and ``shift`` is ``(C,)`` float32.
        """

    @abstractmethod
    def depthwise_weight_gradient(
        self, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
    ) -> mx.array:
        """``(K, C)`` float32: ``Σ over links (i, o, k) of cotangent[o] * feats[i]``."""

    @abstractmethod
    def segment_reduce(self, values: mx.array, segments: Segments, mode: Reduction) -> mx.array:
        """Reduce ``(n_in, C)`` values to ``(n_out, C)`` of the same dtype.

        ``sum`` is weighted, ``mean`` divides it by the sum of the weights, and ``max`` ignores the
        weights and keeps NaN. A segment with no entries, or a mean with no weight, gives 0. One
        segment may hold nearly all rows, as in global pooling.
        """

    @abstractmethod
    def segment_match(
        self, values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
    ) -> mx.array:
        """``out[s, c] = Σ over rows i of s where values[i, c] == wanted[s, c] of payload[i, c]``.

        ``payload`` and the result are float32, None counts the matches, and weights are ignored.
        This is the gradient of ``max``.
        """

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
    ) -> mx.array:
        """For each query, the weighted sum of its group's values; zeros if it meets no key.

        ``queries`` is ``(N, C)``, ``keys`` is ``(M, C)`` and ``values`` is ``(M, C')``, all of one
        dtype. Rows that are in no group may hold NaN. Memory is linear in the rows.
        """
        return self.attention_forward(queries, keys, values, groups, scoring).out

    @abstractmethod
    def attention_forward(
        self, queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
    ) -> Attended:
        """`attention`, with what its gradient needs."""

    @abstractmethod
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
        """The gradients of the queries, the keys, the values and, if there is one, the table."""

    @abstractmethod
    def channel_affine(self, values: mx.array, epilogue: Epilogue) -> mx.array:
        """``epilogue(values)`` for ``(N, C)`` values, accurate when the center ≫ their spread."""

    @abstractmethod
    def channel_moments(self, values: mx.array) -> tuple[mx.array, mx.array]:
        """The float32 mean and biased variance of each channel, accurate when mean ≫ spread."""

    @abstractmethod
    def channel_sums(
        self,
        cotangent: mx.array,
        gate: mx.array | None,
        values: mx.array | None,
        center: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        """``Σ g`` and ``Σ g * (values - center)`` over the rows, each ``(C,)`` float32.

        ``g`` is the cotangent where ``gate > 0`` and 0 elsewhere: the gradient through a ReLU
        whose output was ``gate``. Without ``values`` the second sum is 0.
        """

    @abstractmethod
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
        """``g * scale + (values - center) * slope + shift``, with ``g`` as in `channel_sums`.

        The last four are given together or not at all. The result has the cotangent's dtype.
        """

    def batch_norm_gradient(
        self, cotangent: mx.array, gate: mx.array | None, values: mx.array, norm: Epilogue
    ) -> Sequence[mx.array]:
        """The gradients of a batch norm's values, scale and shift.

        Args:
            cotangent: Of the norm's output.
            gate: That output if a ReLU follows the norm directly, and otherwise None.
            values: The norm's input.
            norm: The values' own center and variance, with eps, scale and shift, all float32.
        """
        assert norm.variance is not None and norm.eps is not None
        rows, inverse = values.shape[0], mx.rsqrt(norm.variance + norm.eps)
        total, spread = self.channel_sums(cotangent, gate, values, norm.center)
        gain = inverse if norm.scale is None else norm.scale * inverse
        slope, shift = -gain * (spread * inverse) * (inverse / rows), -gain * total / rows
        moved = self.channel_combine(cotangent, gate, gain, values, norm.center, slope, shift)
        return [moved, spread * inverse, total]


def _scatter_table(out_rows: mx.array, taps: mx.array, kernel_map: KernelMap) -> mx.array:
    """The table in which input row ``i`` sits at each ``(out_rows[i, j], taps[i, j])``."""
    in_rows = mx.arange(kernel_map.n_in, dtype=mx.int32)[:, None]
    # Absent links land in a spare last row.
    table = mx.full((kernel_map.n_out + 1, kernel_map.volume), -1, mx.int32)
    return table.at[out_rows, taps].maximum(in_rows)[:-1]


@functools.cache
def _load(name: str) -> Route:
    if name == "cpu" and not can_see_graph():
        return _load("reference")
    return importlib.import_module(f"mlx_lattice.backend.{name}.route").ROUTE


@contextlib.contextmanager
def using_route(name: str | None) -> Iterator[None]:
    """Compute on the named route inside this block, in this thread; None undoes an outer choice."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def current_route(dtype: mx.Dtype = mx.int32) -> Route:
    """The route that computes on values of ``dtype`` at this moment.

    It is the one that `using_route` or else ``MLX_LATTICE_BACKEND`` names, and by default the one
    for MLX's device.
    """
    require_unforked()
    if dtype == mx.float64:
        return _load("reference")
    name = _chosen.get() or os.environ.get(ROUTE_VARIABLE, "").strip().lower()
    if not name:
        on_gpu = "metal" if sys.platform == "darwin" else "reference"
        name = "cpu" if intended_device() == mx.cpu else on_gpu
    elif name not in ROUTE_NAMES:
        raise ValueError(
            f"{ROUTE_VARIABLE} is {name!r}; unset it, or use one of {', '.join(ROUTE_NAMES)}."
        )
    if name == "metal" and not metal_available():
        raise ValueError(
            f"{ROUTE_VARIABLE} is 'metal', but this machine has no Metal GPU; unset it."
        )
    return _load(name)


def backend_info() -> dict[str, Any]:
    """The version, what this machine can do, and the route in use.

    Returns:
        ``version``, ``capabilities`` (``cpu``, ``metal`` and ``mlir``, which says that artifacts
        run), ``route``, ``device``, ``mlx_version``, and the route's own facts, such as ``isa``
        and ``threads`` on the CPU, or ``gpu`` and ``matrix_unit`` on Metal.
    """
    route = current_route()
    return {
        "version": __version__,
        "capabilities": {"cpu": True, "metal": metal_available(), "mlir": True},
        "route": route.name,
        "device": intended_device().type.name,
        "mlx_version": mx.__version__,  # type: ignore[attr-defined]
        **route.describe(),
    }
