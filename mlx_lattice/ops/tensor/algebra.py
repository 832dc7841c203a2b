"""Arithmetic and concatenation between tensors, whose voxels may differ."""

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
    """Give a tensor other features, and keep its coordinates and cached kernel maps.

    Args:
        x: A sparse tensor of ``N`` rows.
        feats: ``(N, C)`` features, with any number of channels.
    """
    return with_feats(x, feats)


def align_sparse(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseAlignment:
    """Join the voxels of two tensors, and match their rows.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.

    Returns:
        The voxels of the join, with each one's row on either side, or −1.
    """
    left, right = comparable(lhs, rhs)
    return alignment_of(left.geometry, right.geometry, join, lhs.coords.dtype)


@interceptable
def gather_aligned_features(x: SparseTensor, rows: mx.array, *, fill: float = 0.0) -> mx.array:
    """Gather rows of features, such as one side of a `SparseAlignment`.

    Args:
        x: A sparse tensor with ``C`` channels.
        rows: ``(M,)`` int32 row numbers. A negative one stands for an absent voxel.
        fill: The value of an absent voxel.

    Returns:
        An ``(M, C)`` array.
    """
    return gather_filled(x.feats, active_row_numbers(layout_of(x), rows, absent=True), fill)


@interceptable
def reindex_sparse(input: SparseTensor, target: SparseTensor, *, fill: float = 0.0) -> SparseTensor:
    """Move a tensor's features onto the voxels of another.

    Args:
        input: The tensor whose features are read.
        target: A tensor of the same stride. Only its coordinates matter.
        fill: The value at the voxels that ``input`` lacks.

    Returns:
        A tensor that shares the coordinates and cached kernel maps of ``target``.
    """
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
    """Combine the features of two tensors, voxel by matching voxel.

    Tensors of one identity keep it, and need no lookup. Otherwise the result has a new identity.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        op: ``"add"``, ``"sub"``, ``"mul"``, ``"div"``, ``"maximum"`` or ``"minimum"``.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
        lhs_fill: The value of a voxel that ``lhs`` lacks.
        rhs_fill: The value of a voxel that ``rhs`` lacks.
    """
    return combine(lhs, rhs, op, join, lhs_fill, rhs_fill)


sparse_binary = sparse_binary_op


def sparse_add(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "outer") -> SparseTensor:
    """Add two tensors voxel by voxel. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    return sparse_binary_op(lhs, rhs, "add", join=join)


def sparse_sub(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "outer") -> SparseTensor:
    """Subtract ``rhs`` from ``lhs`` voxel by voxel. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    return sparse_binary_op(lhs, rhs, "sub", join=join)


def sparse_mul(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """Multiply two tensors voxel by voxel. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    return sparse_binary_op(lhs, rhs, "mul", join=join)


def sparse_maximum(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """Take the larger of two tensors' features, voxel by voxel. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    return sparse_binary_op(lhs, rhs, "maximum", join=join)


def sparse_minimum(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseTensor:
    """Take the smaller of two tensors' features, voxel by voxel. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride and number of channels.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    return sparse_binary_op(lhs, rhs, "minimum", join=join)


def _side_by_side(layout: Layout, tensors: Sequence[SparseTensor]) -> SparseTensor:
    if len({x.dtype for x in tensors}) == 1:
        return result_of(layout, Concatenation([step_of(x) for x in tensors]))
    return wrap(layout, mx.concatenate([x.feats for x in tensors], axis=1))


@interceptable
def sparse_cat_aligned(
    lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner"
) -> SparseTensor:
    """Put the channels of ``rhs`` after those of ``lhs``. An absent voxel counts as 0.

    Args:
        lhs: A sparse tensor.
        rhs: A sparse tensor of the same stride.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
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
    """Concatenate the channels of tensors, as a skip connection does.

    Tensors of one identity keep it, and need no lookup. Others are joined from left to right, and
    an absent voxel counts as 0.

    Args:
        tensors: One or more sparse tensors of the same stride.
        join: Which voxels the result has: ``"inner"`` those in both, ``"outer"`` those in either,
            and ``"left"`` or ``"right"`` those of one side.
    """
    first, *others = _require_tensors(tensors)
    for other in others:
        first = sparse_cat_aligned(first, other, join=join)
    return first


@interceptable
def union(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Add tensors on the union of their voxels.

    Args:
        tensors: One or more sparse tensors of the same stride and number of channels.

    Returns:
        A tensor with a new identity, whose voxels come in the order in which they first occur.
    """
    items = _require_tensors(tensors)
    require_same_channels(items)
    geometry = united(*(layout_of(x).geometry for x in items))
    widest = max((layout_of(x) for x in items), key=lambda layout: layout.declared_batch_size or 0)
    terms = [backend.gather_rows(x.feats, rows_in(layout_of(x).geometry, geometry)) for x in items]
    return wrap(layout_of(items[0]).derived(geometry, other=widest), sum(terms[1:], terms[0]))
