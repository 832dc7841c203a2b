"""The plain records that relations are made of. Index arrays are int32."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core._checks import require_array, require_choice, validate_coords, validate_count
from mlx_lattice.core._records import check_vector
from mlx_lattice.core.relations.specs import Offsets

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
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} is {value!r}; it must be a non-negative int.")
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
    """For each link, the input row, the output row and the tap."""

    in_rows: mx.array
    out_rows: mx.array
    kernel_ids: mx.array


@dataclass(frozen=True, eq=False)
class NeighborEdges(_Columns):
    """For each neighbour, its query's row, its own row and its rank among that query's."""

    query_rows: mx.array
    source_rows: mx.array
    neighbor_ids: mx.array


@dataclass(frozen=True, eq=False)
class RelationCSRView:
    """Edges in groups: group ``g`` has ``edge_ids[row_offsets[g]:row_offsets[g + 1]]``.

    Without ``edge_ids``, the offsets index the edges as they are stored.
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
    """The links as a table.

    Attributes:
        out_in_map: ``(N_out, K)``, the input row of each tap, or −1.
        row_masks: ``(N_out, ceil(K / 32))``. A present tap sets bit ``k % 32`` of word ``k // 32``.
    """

    out_in_map: mx.array
    row_masks: mx.array

    def __post_init__(self) -> None:
        check_table(self.out_in_map, "out_in_map")
        rows, volume = self.out_in_map.shape
        check_table(self.row_masks, "row_masks", rows, -(-volume // 32))


@dataclass(frozen=True, eq=False)
class RelationSortedImplicitGemmView:
    """The table of a kernel of up to 32 taps, with its rows sorted by their masks.

    Attributes:
        sorted_out_in_map: ``out_in_map[reorder_rows]``.
        sorted_kv_out_in_map: Its transpose.
        reorder_rows: The stable order of the masks.
        tile_masks: The OR of each 16 sorted masks, with zeros up to a multiple of four.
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
    """What a relation links, apart from its edges. ``counts`` is ``[edges, output rows]``."""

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
