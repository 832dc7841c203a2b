"""Arithmetic and concatenation between tensors, on one support or on a join of two."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core._checks import FLOATS, require_choice
from mlx_lattice.core._layout import Layout
from mlx_lattice.core.coords.alignment import (
    Join,
    SparseAlignment,
    alignment_of,
    joined,
    rows_in,
    united,
)
from mlx_lattice.core.tensor import OPERATIONS, SparseTensor, check_feats, require_tensor, wrap
from mlx_lattice.ops._intercept import interceptable
from mlx_lattice.ops._selection import active_row_numbers, gather_filled
from mlx_lattice.ops._steps import Concatenation, Sum
from mlx_lattice.ops.fusion import map_feats, result_of, step_of

BinaryOp = Literal["add", "sub", "mul", "div", "maximum", "minimum"]

_FUNCTIONS: dict[str, Callable[[Any, Any], mx.array]] = {
    "add": mx.add,
    "sub": mx.subtract,
    "mul": mx.multiply,
    "div": mx.divide,
    "maximum": mx.maximum,
    "minimum": mx.minimum,
}


def _comparable(
    lhs: SparseTensor, rhs: SparseTensor, names: tuple[str, str] = ("lhs", "rhs")
) -> tuple[Layout, Layout]:
    left, right = require_tensor(lhs, names[0]), require_tensor(rhs, names[1])
    if left.stride != right.stride:
        raise ValueError(
            f"{names[0]} has stride {left.stride} and {names[1]} has stride {right.stride}; they "
            f"need the same stride, so pool or upsample one first."
        )
    return left, right


def _aligned(
    lhs: SparseTensor, rhs: SparseTensor, join: Join, lhs_fill: float = 0.0, rhs_fill: float = 0.0
) -> tuple[Layout, SparseTensor, SparseTensor]:
    """The layout of the join, and both operands with its rows."""
    left, right = _comparable(lhs, rhs)
    if left.support is right.support:
        return left.moved(left.support, other=right), lhs, rhs
    geometry, lhs_rows, rhs_rows = joined(left.geometry, right.geometry, join)
    layout = left.derived(geometry, other=right)
    return (
        layout,
        wrap(layout, gather_filled(lhs.feats, lhs_rows, lhs_fill)),
        wrap(layout, gather_filled(rhs.feats, rhs_rows, rhs_fill)),
    )


def _require_same_channels(tensors: Sequence[SparseTensor]) -> None:
    if len({x.channels for x in tensors}) > 1:
        raise ValueError(
            f"The operands have {[x.channels for x in tensors]} channels; they must have the same "
            f"channel count. To put channels side by side, use cat."
        )


@interceptable
def replace_feature(x: SparseTensor, feats: mx.array) -> SparseTensor:
    """``x`` with other ``(N, C)`` features, and the same identity."""
    layout = require_tensor(x)
    check_feats(feats, x.capacity)
    return wrap(layout, feats)


@interceptable
def cast_features(x: SparseTensor, dtype: mx.Dtype) -> SparseTensor:
    return wrap(x._layout, x.feats.astype(dtype))


def align_sparse(lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner") -> SparseAlignment:
    """`build_sparse_alignment` of two tensors of one stride."""
    left, right = _comparable(lhs, rhs)
    return alignment_of(left.geometry, right.geometry, join, lhs.coords.dtype)


@interceptable
def gather_aligned_features(x: SparseTensor, rows: mx.array, *, fill: float = 0.0) -> mx.array:
    """``(len(rows), C)``: the features of the listed rows, and ``fill`` for a negative one."""
    return gather_filled(x.feats, active_row_numbers(require_tensor(x), rows, absent=True), fill)


@interceptable
def reindex_sparse(input: SparseTensor, target: SparseTensor, *, fill: float = 0.0) -> SparseTensor:
    """``input`` at the rows of ``target``, with its identity, and ``fill`` where absent."""
    source, layout = _comparable(input, target, ("input", "target"))
    if source.support is layout.support:
        return wrap(layout, input.feats)
    layout.geometry.require_distinct()
    return wrap(layout, gather_filled(input.feats, rows_in(source.geometry, layout.geometry), fill))


@interceptable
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
    require_choice(op, get_args(BinaryOp), "op")
    layout, lhs, rhs = _aligned(lhs, rhs, join, lhs_fill, rhs_fill)
    _require_same_channels((lhs, rhs))
    left, right = step_of(lhs), step_of(rhs)
    if op == "add" and left.dtype == right.dtype and left.dtype in FLOATS:
        return result_of(layout, Sum(left, right))
    return wrap(layout, layout.geometry.cleared(_FUNCTIONS[op](left.value(), right.value())))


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


@interceptable
def scalar_binary_op(lhs: Any, rhs: Any, op: BinaryOp) -> SparseTensor:
    """Arithmetic between a tensor and a number, on either side, or a 0-d array."""
    if isinstance(lhs, SparseTensor):
        return map_feats(lhs, lambda feats: _FUNCTIONS[op](feats, rhs))
    return map_feats(rhs, lambda feats: _FUNCTIONS[op](lhs, feats))


def _operator(lhs: Any, rhs: Any, op: BinaryOp) -> SparseTensor:
    if isinstance(lhs, SparseTensor) and isinstance(rhs, SparseTensor):
        return sparse_binary_op(lhs, rhs, op, join="outer" if op in ("add", "sub") else "inner")
    lhs, rhs = (side.item() if isinstance(side, np.generic) else side for side in (lhs, rhs))
    other = rhs if isinstance(lhs, SparseTensor) else lhs
    if not (isinstance(other, int | float) or (isinstance(other, mx.array) and not other.ndim)):
        # NotImplemented would let the tuple underneath concatenate or repeat itself.
        raise TypeError(
            f"A SparseTensor takes another or a scalar as operand, not {type(other).__name__}; "
            f"use broadcast_add for per-item vectors, or x.replace(feats=...)."
        )
    return scalar_binary_op(lhs, rhs, op)


def _side_by_side(layout: Layout, tensors: Sequence[SparseTensor]) -> SparseTensor:
    if len({x.dtype for x in tensors}) == 1:
        return result_of(layout, Concatenation([step_of(x) for x in tensors]))
    return wrap(layout, mx.concatenate([x.feats for x in tensors], axis=1))


@interceptable
def sparse_cat_aligned(
    lhs: SparseTensor, rhs: SparseTensor, *, join: Join = "inner"
) -> SparseTensor:
    """The channels of ``lhs`` and then those of ``rhs`` on the rows of a join; 0 where absent."""
    layout, lhs, rhs = _aligned(lhs, rhs, join)
    return _side_by_side(layout, (lhs, rhs))


def _require_tensors(tensors: Sequence[SparseTensor]) -> list[SparseTensor]:
    items = [] if isinstance(tensors, SparseTensor) else list(tensors)
    if not items:
        raise ValueError("tensors must be a list of at least one SparseTensor.")
    for position, x in enumerate(items):
        _comparable(items[0], x, ("tensors[0]", f"tensors[{position}]"))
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
    _require_same_channels(items)
    geometry = united(*(x._layout.geometry for x in items))
    widest = max((x._layout for x in items), key=lambda layout: layout.declared_batch_size or 0)
    terms = [backend.gather_rows(x.feats, rows_in(x._layout.geometry, geometry)) for x in items]
    return wrap(items[0]._layout.derived(geometry, other=widest), sum(terms[1:], terms[0]))


OPERATIONS.update(operator=_operator, astype=cast_features, replace_feature=replace_feature)
