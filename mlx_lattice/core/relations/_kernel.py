"""The links of a kernel, as a caller sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import FrozenInstanceError
from functools import cached_property
from operator import attrgetter
from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap
from mlx_lattice.backend.primitives.edges import count_entries, offsets_of
from mlx_lattice.core._checks import checked_rows
from mlx_lattice.core._records import check_vector
from mlx_lattice.core.relations import _tables
from mlx_lattice.core.relations._parts import (
    RelationCSRView,
    RelationEdges,
    RelationImplicitGemmView,
    RelationKind,
    RelationSortedImplicitGemmView,
    SparseRelationContract,
    read_edge_count,
    used_edges,
)

_LAZY = ("edges", "counts", "contract", "output_csr", "input_csr", "kernel_csr")


class Frozen:
    """Refuses assignment, while its own methods may fill in what they derive."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is immutable; {name} cannot be set.")


def shortcut(path: str) -> Any:
    return property(attrgetter(path), doc=f"Short for ``{path}``.")


def or_zeros(given: mx.array | None, length: int, name: str) -> mx.array:
    if given is None:
        return mx.zeros((length,), mx.int32)
    check_vector(given, None, name)
    return given


def _settled(record: Any) -> Any:
    backend.settle(vars(record))
    return record


class KernelRelation(Frozen):
    """Which input row each tap of a kernel brings to each output row.

    One from `kernel_relation` and its siblings shows the very map that convolution uses, and
    derives its edges and each view when they are first read. Edges are sorted by output row and
    then by tap; generative ones by output row and then by input row.

    The constructor takes a relation of your own. Views that you leave out hold zeros, and indices
    are checked when something is computed from them.

    Attributes:
        kernel_offsets: Each tap's offset, before padding.
        out_coords: The output rows.
        n_in_capacity: The input rows, padding included.
        n_out_capacity: The output rows, padding included.
        n_kernels: The number of taps.
        implicit_gemm: None until `require_implicit_gemm` has built it.
        sorted_implicit_gemm: None until `require_sorted_implicit_gemm` has built it.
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
    def _of_map(cls, kernel_map: KernelMap, out_count: mx.array, **facts: Any) -> KernelRelation:
        """``facts`` are the contract's fields, but for the counts and sizes."""
        relation = cls.__new__(cls)
        sizes = {"n_in_capacity": kernel_map.n_in, "n_out_capacity": kernel_map.n_out}
        facts |= {**sizes, "n_kernels": kernel_map.volume}
        vars(relation).update(_map=kernel_map, _facts=facts, _out_count=out_count)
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
            return _tables.table_of(self._map)
        n_out, volume = self.n_out_capacity, self.n_kernels
        if n_out is None or not volume:
            raise ValueError(
                "This relation does not state its sizes; build it with out_coords or "
                "n_out_capacity, and with kernel_offsets or n_kernels."
            )
        _tables.check_table_fits(n_out, volume)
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
        by_input = self._facts["kind"] == "generative" and not self._has_one_parent
        return _settled(_tables.edges_of(self._table(), self.row_offsets, by_input=by_input))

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
        view = self.implicit_gemm or _tables.masked_view(self._table())
        vars(self)["implicit_gemm"] = view
        return view

    def require_sorted_implicit_gemm(self) -> RelationSortedImplicitGemmView:
        """That table sorted by its masks, built once. The kernel may have up to 32 taps."""
        view = self.sorted_implicit_gemm or _tables.sorted_view(self.require_implicit_gemm())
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
