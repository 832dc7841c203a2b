"""The records that list a kernel map or the result of a neighbour search.

They are there to be inspected. Convolution needs none of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import FrozenInstanceError, dataclass, fields
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap
from mlx_lattice.backend.primitives.edges import count_entries, offsets_of
from mlx_lattice.engine import tables
from mlx_lattice.engine.checks import (
    INT32_MAX,
    check_fits,
    check_vector,
    checked_rows,
    positive_count,
    require_array,
    require_choice,
    validate_coords,
    validate_count,
)
from mlx_lattice.engine.kernel import Offsets
from mlx_lattice.engine.neighbors import cells_in_ball
from mlx_lattice.engine.padding import require_declared

__all__ = [
    "KernelRelation",
    "NeighborEdges",
    "NeighborRelation",
    "RelationCSRView",
    "RelationEdges",
    "RelationImplicitGemmView",
    "RelationKind",
    "RelationSortedImplicitGemmView",
    "RelationView",
    "SparseRelationContract",
]


RelationKind = Literal["forward", "target", "submanifold", "transposed", "generative"]


def check_columns(**columns: Any) -> None:
    """Refuse all but int32 vectors of one length."""
    for name, column in columns.items():
        check_vector(column, None, name)
    lengths = {name: column.shape[0] for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The edge arrays must have the same row count, got {lengths}.")


def check_table(value: Any, name: str, rows: int | None = None, columns: int | None = None) -> None:
    require_array(value, name)
    fits = value.ndim == 2 and rows in (None, value.shape[0]) and columns in (None, value.shape[1])
    if value.dtype != mx.int32 or not fits:
        shape = ", ".join("any" if size is None else str(size) for size in (rows, columns))
        raise ValueError(
            f"{name} must be int32 with shape ({shape}), got {value.dtype} and {value.shape}."
        )


def checked_size(value: Any, name: str, implied: int | None = None, by: str = "") -> int | None:
    """A size that is stated, implied by another argument, both or neither."""
    if value is None:
        return implied
    if not hasattr(value, "__index__") or not 0 <= value < INT32_MAX:
        raise ValueError(f"{name} is {value!r}; it must be a non-negative int within int32.")
    if implied not in (None, value):
        raise ValueError(f"{name} is {value}, but {by} has {implied} rows; they must agree.")
    return int(value)


def used_edges(column: mx.array, counts: mx.array) -> mx.array:
    """A value for each edge, with −1 past the count of edges."""
    return mx.where(mx.arange(column.shape[0], dtype=mx.int32) < counts[0], column, -1)


def read_edge_count(counts: mx.array, capacity: int) -> int | None:
    """The checked number of edges, or None if it is traced."""
    known = backend.read_back(counts)
    if known is not None and not 0 <= known[0] <= capacity:
        raise ValueError(f"counts states {known[0]} edges, out of range for arrays of {capacity}.")
    return None if known is None else int(known[0])


@dataclass(frozen=True, eq=False)
class _Columns:
    def __post_init__(self) -> None:
        check_columns(**vars(self))

    @property
    def capacity(self) -> int:
        """The length of the arrays, padding included."""
        return getattr(self, fields(self)[0].name).shape[0]


@dataclass(frozen=True, eq=False)
class RelationEdges(_Columns):
    """The ``E`` edges of a kernel map, each of which brings one input row to one output row.

    Args:
        in_rows: ``(E,)`` int32, the input row of each edge.
        out_rows: ``(E,)`` int32, its output row.
        kernel_ids: ``(E,)`` int32, its tap.
    """

    in_rows: mx.array
    out_rows: mx.array
    kernel_ids: mx.array


@dataclass(frozen=True, eq=False)
class NeighborEdges(_Columns):
    """The ``E`` edges of a neighbour search, each of which joins a query to one neighbour.

    Args:
        query_rows: ``(E,)`` int32, the query of each edge.
        source_rows: ``(E,)`` int32, the neighbour's row.
        neighbor_ids: ``(E,)`` int32, its rank among that query's neighbours, from 0.
    """

    query_rows: mx.array
    source_rows: mx.array
    neighbor_ids: mx.array


@dataclass(frozen=True, eq=False)
class RelationCSRView:
    """Edges in groups, in compressed sparse row form.

    Args:
        row_offsets: int32, one more than there are groups. Group ``g`` has the edges
            ``edge_ids[row_offsets[g]:row_offsets[g + 1]]``.
        edge_ids: ``(E,)`` int32 edge numbers. If it is None, the offsets index the edges as they
            are stored.
    """

    row_offsets: mx.array
    edge_ids: mx.array | None = None

    def __post_init__(self) -> None:
        check_vector(self.row_offsets, None, "row_offsets")
        if self.edge_ids is not None:
            check_vector(self.edge_ids, None, "edge_ids")


RelationView = RelationCSRView


@dataclass(frozen=True, eq=False)
class RelationImplicitGemmView:
    """A kernel map as a table, with a row for each output and a column for each tap.

    Args:
        out_in_map: ``(N_out, K)`` int32, the input row that each tap reads, or −1.
        row_masks: ``(N_out, ceil(K / 32))`` int32. If tap ``k`` finds a row, bit ``k % 32`` of word
            ``k // 32`` is set.
    """

    out_in_map: mx.array
    row_masks: mx.array

    def __post_init__(self) -> None:
        check_table(self.out_in_map, "out_in_map")
        rows, volume = self.out_in_map.shape
        check_table(self.row_masks, "row_masks", rows, -(-volume // 32))


@dataclass(frozen=True, eq=False)
class RelationSortedImplicitGemmView:
    """The table of a kernel of up to 32 taps, with its rows sorted by their tap masks.

    Args:
        sorted_out_in_map: ``(N_out, K)`` int32, which is ``out_in_map[reorder_rows]``.
        sorted_kv_out_in_map: Its ``(K, N_out)`` transpose.
        reorder_rows: ``(N_out,)`` int32, the stable order of the masks.
        tile_masks: The OR of each 16 sorted masks, padded with zeros to a multiple of four entries.
    """

    sorted_out_in_map: mx.array
    sorted_kv_out_in_map: mx.array
    reorder_rows: mx.array
    tile_masks: mx.array

    def __post_init__(self) -> None:
        check_table(self.sorted_out_in_map, "sorted_out_in_map")
        rows, volume = self.sorted_out_in_map.shape
        check_table(self.sorted_kv_out_in_map, "sorted_kv_out_in_map", volume, rows)
        check_vector(self.reorder_rows, rows, "reorder_rows")
        check_vector(self.tile_masks, None, "tile_masks")


@dataclass(frozen=True, eq=False)
class SparseRelationContract:
    """What a `KernelRelation` is for: its coordinates, sizes and kernel, without its edges.

    Args:
        counts: ``(2,)`` int32, the numbers of edges and of active output rows.
        kernel_offsets: The offset of each tap, before padding.
        out_coords: ``(N_out, 1 + D)`` coordinates of the output.
        n_in_capacity: The number of input rows, padding included.
        n_out_capacity: The number of output rows, padding included. It follows from ``out_coords``.
        n_kernels: The number of taps. It follows from ``kernel_offsets``.
        source_coords: The coordinates of the input.
        source_active_rows: ``(1,)`` int32, how many of them are not padding.
        target_coords: The coordinates of the output.
        target_active_rows: ``(1,)`` int32, how many of those are not padding.
        stride: The kernel's stride on each axis.
        padding: The kernel's padding on each axis.
        kind: ``"forward"``, ``"target"``, ``"submanifold"``, ``"transposed"`` or ``"generative"``.
    """

    counts: mx.array
    kernel_offsets: Offsets
    out_coords: mx.array | None = None
    n_in_capacity: int | None = None
    n_out_capacity: int | None = None
    n_kernels: int | None = None
    source_coords: mx.array | None = None
    source_active_rows: mx.array | None = None
    target_coords: mx.array | None = None
    target_active_rows: mx.array | None = None
    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, ...] = (0, 0, 0)
    kind: RelationKind = "forward"

    def __post_init__(self) -> None:
        check_vector(self.counts, 2, "counts")
        require_choice(self.kind, get_args(RelationKind), "kind")
        for name, value in vars(self).items():
            if value is not None and name.endswith("_coords"):
                validate_coords(value, name=name, ndim=None)
            if value is not None and name.endswith("_active_rows"):
                validate_count(value, name)
        offsets = tuple(tuple(map(int, offset)) for offset in self.kernel_offsets)
        n_out = None if self.out_coords is None else self.out_coords.shape[0]
        vars(self).update(
            kernel_offsets=offsets,
            n_in_capacity=checked_size(self.n_in_capacity, "n_in_capacity"),
            n_out_capacity=checked_size(self.n_out_capacity, "n_out_capacity", n_out, "out_coords"),
            n_kernels=checked_size(
                self.n_kernels, "n_kernels", len(offsets) or None, "kernel_offsets"
            ),
        )

    @property
    def edge_count(self) -> mx.array:
        """``(1,)``: the number of edges."""
        return self.counts[:1]

    @property
    def out_count(self) -> mx.array:
        """``(1,)``: the number of active output rows."""
        return self.counts[1:]


_LAZY = ("edges", "counts", "contract", "output_csr", "input_csr", "kernel_csr")


class Frozen:
    """Refuses assignment, while its own methods may fill in what they derive."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is immutable; {name} cannot be set.")


def shortcut(path: str) -> Any:
    return property(attrgetter(path), doc=f"Short for ``{path}``.")


def or_zeros(given: mx.array | None, length: int, name: str) -> mx.array:
    if given is None:
        check_fits(name, length, 4, "state the real number of rows")
        return mx.zeros((length,), mx.int32)
    check_vector(given, None, name)
    return given


def _settled(record: Any) -> Any:
    backend.settle(vars(record))
    return record


class KernelRelation(Frozen):
    """A kernel map, or rulebook: which input row each tap brings to each output row.

    One from `kernel_relation` and its siblings shows the very map that convolution uses, and lists
    its edges and views only when they are first read. Edges are sorted by output row and then by
    tap; generative ones by output row and then by input row.

    The constructor takes a relation of your own, whose arrays are all int32. Views that you leave
    out hold zeros, and indices are checked when something is computed from them.

    Args:
        in_rows: ``(E,)``, the input row of each edge.
        out_rows: ``(E,)``, its output row.
        kernel_ids: ``(E,)``, its tap.
        row_offsets: ``(N_out + 1,)``, where the edges of each output row start.
        counts: ``(2,)``, the numbers of edges and of active output rows.
        in_row_offsets: ``(N_in + 1,)``, where each input row starts in ``in_edge_ids``.
        in_edge_ids: ``(E,)``, the edges grouped by input row.
        kernel_row_offsets: ``(K + 1,)``, where each tap starts in ``kernel_edge_ids``.
        kernel_edge_ids: ``(E,)``, the edges grouped by tap.
        kernel_offsets: The offset of each tap, before padding.
        out_coords: ``(N_out, 1 + D)`` coordinates of the output.
        n_in_capacity: The number of input rows, padding included.
        n_out_capacity: The number of output rows, padding included. It follows from ``out_coords``.
        n_kernels: The number of taps. It follows from ``kernel_offsets``.
        source_coords: The coordinates of the input.
        source_active_rows: ``(1,)``, how many of them are not padding.
        target_coords: The coordinates of the output.
        target_active_rows: ``(1,)``, how many of those are not padding.
        stride: The kernel's stride on each axis.
        padding: The kernel's padding on each axis.
        kind: ``"forward"``, ``"target"``, ``"submanifold"``, ``"transposed"`` or ``"generative"``.
        implicit_gemm: The map as a table. It is None until `require_implicit_gemm` builds it.
        sorted_implicit_gemm: The sorted table. It is None until `require_sorted_implicit_gemm`
            builds it.
    """

    _map: KernelMap | None = None
    _facts: dict[str, Any]
    implicit_gemm: RelationImplicitGemmView | None = None
    sorted_implicit_gemm: RelationSortedImplicitGemmView | None = None
    kernel_offsets: tuple[tuple[int, ...], ...]
    out_coords: mx.array | None
    n_in_capacity: int | None
    n_out_capacity: int | None
    n_kernels: int | None

    def __init__(
        self,
        in_rows: mx.array,
        out_rows: mx.array,
        kernel_ids: mx.array,
        *,
        row_offsets: mx.array | None = None,
        counts: mx.array | None = None,
        in_row_offsets: mx.array | None = None,
        in_edge_ids: mx.array | None = None,
        kernel_row_offsets: mx.array | None = None,
        kernel_edge_ids: mx.array | None = None,
        kernel_offsets: Sequence[Sequence[int]] = (),
        out_coords: mx.array | None = None,
        n_in_capacity: int | None = None,
        n_out_capacity: int | None = None,
        n_kernels: int | None = None,
        source_coords: mx.array | None = None,
        source_active_rows: mx.array | None = None,
        target_coords: mx.array | None = None,
        target_active_rows: mx.array | None = None,
        stride: tuple[int, ...] = (1, 1, 1),
        padding: tuple[int, ...] = (0, 0, 0),
        kind: RelationKind = "forward",
        implicit_gemm: RelationImplicitGemmView | None = None,
        sorted_implicit_gemm: RelationSortedImplicitGemmView | None = None,
    ) -> None:
        edges = RelationEdges(in_rows, out_rows, kernel_ids)
        if counts is None:
            counts = mx.array([edges.capacity, 0 if out_coords is None else len(out_coords)])
        contract = SparseRelationContract(
            counts,
            tuple(map(tuple, kernel_offsets)),
            out_coords,
            n_in_capacity,
            n_out_capacity,
            n_kernels,
            source_coords,
            source_active_rows,
            target_coords,
            target_active_rows,
            stride,
            padding,
            kind,
        )
        self._describe(vars(contract))
        n_out, n_in, volume = (
            (size or 0) + 1 for size in (self.n_out_capacity, self.n_in_capacity, self.n_kernels)
        )
        vars(self).update(
            edges=edges,
            counts=counts,
            contract=contract,
            output_csr=RelationCSRView(or_zeros(row_offsets, n_out, "row_offsets")),
            input_csr=RelationCSRView(
                or_zeros(in_row_offsets, n_in, "in_row_offsets"),
                or_zeros(in_edge_ids, edges.capacity, "in_edge_ids"),
            ),
            kernel_csr=RelationCSRView(
                or_zeros(kernel_row_offsets, volume, "kernel_row_offsets"),
                or_zeros(kernel_edge_ids, edges.capacity, "kernel_edge_ids"),
            ),
            implicit_gemm=implicit_gemm,
            sorted_implicit_gemm=sorted_implicit_gemm,
        )

    @classmethod
    def _of_map(
        cls, kernel_map: KernelMap, out_count: mx.array, may_pad: bool, **facts: Any
    ) -> KernelRelation:
        """``facts`` are the contract's fields, but for the counts and sizes."""
        relation = cls.__new__(cls)
        sizes = {"n_in_capacity": kernel_map.n_in, "n_out_capacity": kernel_map.n_out}
        facts |= {**sizes, "n_kernels": kernel_map.volume}
        vars(relation).update(_map=kernel_map, _facts=facts, _out_count=out_count, _may_pad=may_pad)
        relation._describe(facts)
        return relation

    def _describe(self, facts: dict[str, Any]) -> None:
        shown = ("kernel_offsets", "out_coords", "n_in_capacity", "n_out_capacity", "n_kernels")
        vars(self).update({name: facts[name] for name in shown})

    def __getstate__(self) -> dict[str, Any]:
        # The map may hold native objects, which cannot be copied.
        state = {name: getattr(self, name) for name in _LAZY} | vars(self)
        return {name: value for name, value in state.items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return (
            f"KernelRelation(n_in_capacity={self.n_in_capacity}, "
            f"n_out_capacity={self.n_out_capacity}, n_kernels={self.n_kernels})"
        )

    def _table(self) -> mx.array:
        if self._map is not None:
            return tables.table_of(self._map)
        n_out, volume = self.n_out_capacity, self.n_kernels
        if n_out is None or not volume:
            raise ValueError(
                "This relation does not state its sizes; build it with out_coords or "
                "n_out_capacity, and with kernel_offsets or n_kernels."
            )
        tables.check_table_fits(n_out, volume)
        size = read_edge_count(self.counts, self.edge_capacity)
        limits = (2**31 - 1 if self.n_in_capacity is None else self.n_in_capacity, n_out, volume)
        in_rows, out_rows, taps = (
            checked_rows(column[:size], limit, name)
            for (name, column), limit in zip(vars(self.edges).items(), limits, strict=True)
        )
        # What is not an edge lands in the spare last row or column.
        table = mx.full((n_out + 1, volume + 1), -1, mx.int32)
        return table.at[used_edges(out_rows, self.counts), taps].maximum(in_rows)[:-1, :-1]

    def _grouped(self, keys: mx.array, n_groups: int | None) -> RelationCSRView:
        if not backend.settle(keys):
            keys = used_edges(keys, self.counts)
        return _settled(RelationCSRView(*backend.group_by(keys, n_groups or 0)))

    @cached_property
    def output_csr(self) -> RelationCSRView:
        """The edges of each output row, as they are stored."""
        return _settled(RelationCSRView(offsets_of(count_entries(self._table()))))

    @cached_property
    def input_csr(self) -> RelationCSRView:
        """The edges of each input row, in ascending order."""
        return self._grouped(self.edges.in_rows, self.n_in_capacity)

    @cached_property
    def kernel_csr(self) -> RelationCSRView:
        """The edges of each tap, in ascending order."""
        return self._grouped(self.edges.kernel_ids, self.n_kernels)

    @cached_property
    def edges(self) -> RelationEdges:
        """The links. They are padded only where ``mx.compile`` traces the coordinates."""
        if self._map is not None and self._map.traced:
            require_declared(vars(self)["_may_pad"])
        by_input = self._facts["kind"] == "generative" and not self._has_one_parent
        columns = tables.edges_of(self._table(), self.row_offsets, by_input=by_input)
        return _settled(RelationEdges(*columns))

    @property
    def _has_one_parent(self) -> bool:
        return self._map is not None and isinstance(self._map.links, backend.ParentLinks)

    @cached_property
    def counts(self) -> mx.array:
        """``[edges, active output rows]``."""
        counts = mx.concatenate([self.row_offsets[-1:], vars(self)["_out_count"]])
        backend.settle(counts)
        return counts

    @cached_property
    def contract(self) -> SparseRelationContract:
        """The coordinates, sizes and kernel that the edges belong to."""
        return SparseRelationContract(self.counts, **self._facts)

    def require_implicit_gemm(self) -> RelationImplicitGemmView:
        """The links as a table with masks, built once."""
        view = self.implicit_gemm or RelationImplicitGemmView(*tables.masked_view(self._table()))
        vars(self)["implicit_gemm"] = view
        return view

    def require_sorted_implicit_gemm(self) -> RelationSortedImplicitGemmView:
        """That table sorted by its masks, built once. The kernel may have up to 32 taps."""
        view = self.sorted_implicit_gemm or RelationSortedImplicitGemmView(
            *tables.sorted_view(*vars(self.require_implicit_gemm()).values())
        )
        vars(self)["sorted_implicit_gemm"] = view
        return view

    edge_capacity = shortcut("edges.capacity")
    edge_count = shortcut("contract.edge_count")
    out_count = shortcut("contract.out_count")
    out_view = shortcut("output_csr")
    in_view = shortcut("input_csr")
    kernel_view = shortcut("kernel_csr")
    row_offsets = shortcut("output_csr.row_offsets")
    in_row_offsets = shortcut("input_csr.row_offsets")
    in_edge_ids = shortcut("input_csr.edge_ids")
    kernel_row_offsets = shortcut("kernel_csr.row_offsets")
    kernel_edge_ids = shortcut("kernel_csr.edge_ids")


class NeighborRelation(Frozen):
    """The neighbours of each query, sorted by distance and then by source row.

    `knn_relation` and `radius_relation` return one, and the constructor takes one of your own. The
    first three arguments become ``edges``, a `NeighborEdges`, which is padded only where
    ``mx.compile`` traces the coordinates.

    Args:
        query_rows: ``(E,)`` int32, the query of each edge.
        source_rows: ``(E,)`` int32, the neighbour's row.
        neighbor_ids: ``(E,)`` int32, its rank among that query's neighbours, from 0.
        distances: ``(E,)`` floats, the squared distances in cells.
        row_offsets: ``(Q + 1,)`` int32. Query ``q`` has the edges
            ``row_offsets[q]:row_offsets[q + 1]``.
        counts: ``(2,)`` int32, the numbers of edges and of active queries.
        n_query_capacity: The number of query rows ``Q``, padding included.
        n_source_capacity: The number of source rows, padding included.
        max_neighbors: The most neighbours that one query can have.
    """

    edges: NeighborEdges
    distances: mx.array
    row_offsets: mx.array
    counts: mx.array
    n_query_capacity: int | None
    n_source_capacity: int | None
    _ball: tuple[int, int] | None = None

    def __init__(
        self,
        query_rows: mx.array,
        source_rows: mx.array,
        neighbor_ids: mx.array,
        distances: mx.array,
        *,
        row_offsets: mx.array | None = None,
        counts: mx.array | None = None,
        n_query_capacity: int | None = None,
        n_source_capacity: int | None = None,
        max_neighbors: int | None = None,
    ) -> None:
        listed = NeighborEdges(query_rows, source_rows, neighbor_ids)
        require_array(distances, "distances")
        if distances.shape != (listed.capacity,) or not mx.issubdtype(distances.dtype, mx.floating):
            raise ValueError(
                f"distances must be a float vector with the same row count as the edges, "
                f"{listed.capacity}; got {distances.dtype} with shape {distances.shape}."
            )
        counts = mx.array([listed.capacity, 0]) if counts is None else counts
        check_vector(counts, 2, "counts")
        n_queries = checked_size(n_query_capacity, "n_query_capacity")
        vars(self).update(
            edges=listed,
            distances=distances,
            row_offsets=or_zeros(row_offsets, (n_queries or 0) + 1, "row_offsets"),
            counts=counts,
            n_query_capacity=n_queries,
            n_source_capacity=checked_size(n_source_capacity, "n_source_capacity"),
        )
        if max_neighbors is not None:
            vars(self)["max_neighbors"] = positive_count(max_neighbors, "max_neighbors")

    def __repr__(self) -> str:
        return (
            f"NeighborRelation(n_query_capacity={self.n_query_capacity}, "
            f"n_source_capacity={self.n_source_capacity}, edge_capacity={self.edge_capacity})"
        )

    @cached_property
    def max_neighbors(self) -> int | None:
        """``k``, the cap, or else the number of cells within the radius, up to 2³¹ − 1."""
        return self._ball and cells_in_ball(*self._ball)

    @property
    def edge_count(self) -> mx.array:
        """``(1,)``: the number of edges."""
        return self.counts[:1]

    @property
    def query_count(self) -> mx.array:
        """``(1,)``: the number of active queries."""
        return self.counts[1:]

    edge_capacity = shortcut("edges.capacity")
