"""Arithmetic and concatenation between tensors, on one support or on a join of two."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.coords.alignment import SparseAlignment, alignment_of
from mlx_lattice.core.tensor import (
    SparseTensor,
    aligned,
    combine,
    comparable,
    layout_of,
    require_same_channels,
    result_of,
    step_of,
    with_feats,
    wrap,
)
from mlx_lattice.engine.fusion import Concatenation
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.joins import BinaryOp, Join, gather_filled, rows_in, united
from mlx_lattice.engine.layout import Layout
from mlx_lattice.ops.tensor.selection import active_row_numbers

__all__ = [
    "align_sparse",
    "cat",
    "gather_aligned_features",
    "reindex_sparse",
    "replace_feature",
    "sparse_add",
    "sparse_binary",
    "sparse_binary_op",
    "sparse_cat_aligned",
    "sparse_maximum",
    "sparse_minimum",
    "sparse_mul",
    "sparse_sub",
    "union",
]


def replace_feature(x: SparseTensor, feats: mx.array) -> SparseTensor:
    """``x`` with other ``(N, C)`` features, and the same identity."""
    return with_feats(x, feats)


def align_sparse(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseAlignment:
    """`build_sparse_alignment` of two tensors of one stride."""
    left, right = comparable(lhs, rhs)
    return alignment_of(left.geometry, right.geometry, join, lhs.coords.dtype)


@interceptable
def gather_aligned_features(x: SparseTensor, rows: mx.array, *, fill: float = 0.0) -> mx.array:
    """``(len(rows), C)``: the features of the listed rows, and ``fill`` for a negative one."""
    return gather_filled(x.feats, active_row_numbers(layout_of(x), rows, absent=True), fill)


@interceptable
def reindex_sparse(input: SparseTensor, target: SparseTensor, *, fill: float = 0.0) -> SparseTensor:
    """``input`` at the rows of ``target``, with its identity, and ``fill`` where absent."""
    source, layout = comparable(input, target, ("input", "target"))
    if source.identity is layout.identity:
        return wrap(layout, input.feats)
    layout.geometry.require_distinct()
    return wrap(layout, gather_filled(input.feats, rows_in(source.geometry, layout.geometry), fill))


def sparse_binary_op(
    lhs: SparseTensor,
    rhs: SparseTensor,
    op: BinaryOp,
    *,
    join: Join = "outer",
    lhs_fill: float = 0.0,
    rhs_fill: float = 0.0,
) -> SparseTensor:
    """Combine two tensors of one stride and width, row by matching row.

    Operands of one identity keep it, and cost no lookup. Otherwise the result has a new key and
    the rows of ``join``, as in `build_sparse_alignment`, and an absent side takes its fill.
    """
    return combine(lhs, rhs, op, join, lhs_fill, rhs_fill)


sparse_binary = sparse_binary_op


def sparse_add(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "outer") -> SparseTensor:
    """``lhs + rhs``, reading an absent row as 0."""
    return sparse_binary_op(lhs, rhs, "add", join=join)


def sparse_sub(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "outer") -> SparseTensor:
    """``lhs - rhs``, reading an absent row as 0."""
    return sparse_binary_op(lhs, rhs, "sub", join=join)


def sparse_mul(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """``lhs * rhs``, reading an absent row as 0."""
    return sparse_binary_op(lhs, rhs, "mul", join=join)


def sparse_maximum(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """The larger of each pair, reading an absent row as 0."""
    return sparse_binary_op(lhs, rhs, "maximum", join=join)


def sparse_minimum(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """The smaller of each pair, reading an absent row as 0."""
    return sparse_binary_op(lhs, rhs, "minimum", join=join)


def _side_by_side(layout: Layout, tensors: Sequence[SparseTensor]) -> SparseTensor:
    if len({x.dtype for x in tensors}) == 1:
        return result_of(layout, Concatenation([step_of(x) for x in tensors]))
    return wrap(layout, mx.concatenate([x.feats for x in tensors], axis=1))


@interceptable
def sparse_cat_aligned(
    lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner"
) -> SparseTensor:
    """The channels of ``lhs`` and then those of ``rhs`` on the rows of a join; 0 where absent."""
    layout, lhs, rhs = aligned(lhs, rhs, join)
    return _side_by_side(layout, (lhs, rhs))


def _require_tensors(tensors: Sequence[SparseTensor]) -> list[SparseTensor]:
    items = [] if isinstance(tensors, SparseTensor) else list(tensors)
    if not items:
        raise ValueError("tensors must be a list of at least one SparseTensor.")
    for position, x in enumerate(items):
        comparable(items[0], x, ("tensors[0]", f"tensors[{position}]"))
    return items


@interceptable
def cat(tensors: Sequence[SparseTensor], *, join: Join = "inner") -> SparseTensor:
    """Concatenate channels. Tensors of different identity are joined, from left to right."""
    first, *others = _require_tensors(tensors)
    for other in others:
        first = sparse_cat_aligned(first, other, join=join)
    return first


@interceptable
def union(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The sum of tensors on the union of their rows, in first-seen order, under a new key."""
    items = _require_tensors(tensors)
    require_same_channels(items)
    geometry = united(*(layout_of(x).geometry for x in items))
    widest = max((layout_of(x) for x in items), key=lambda layout: layout.declared_batch_size or 0)
    terms = [backend.gather_rows(x.feats, rows_in(layout_of(x).geometry, geometry)) for x in items]
    return wrap(layout_of(items[0]).derived(geometry, other=widest), sum(terms[1:], terms[0]))
