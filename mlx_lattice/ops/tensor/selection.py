"""Keeping some of a tensor's rows."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import PerAxis, checked_rows, first_true, per_axis, require_array
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.joins import true_rows
from mlx_lattice.engine.layout import Layout
from mlx_lattice.engine.padding import fitted

__all__ = ["crop", "prune", "prune_mask", "topk_rows", "with_capacity"]


def active_row_numbers(layout: Layout, rows: mx.array, *, absent: bool = False) -> mx.array:
    """A caller's vector of row numbers, each of which must be active."""
    require_array(rows, "rows")
    if rows.ndim != 1:
        raise ValueError(f"rows must be a vector of int32 row numbers, got shape {rows.shape}.")
    limit = layout.geometry.most_active
    checked = mx.stop_gradient(checked_rows(rows, limit, "rows", absent=absent))
    known = backend.read_back(checked)
    return checked if known is None else mx.array(known)


def _kept(
    x: SparseTensor,
    rows: mx.array,
    count: mx.array | None,
    may_repeat: bool,
    capacity: int | None = None,
) -> SparseTensor:
    if capacity is not None:
        rows, count = fitted(rows, count, capacity)
    layout = layout_of(x)
    picked = layout.geometry.picked(
        rows, count, may_repeat=may_repeat, is_fitted=capacity is not None
    )
    return wrap(layout.derived(picked), backend.gather_rows(x.feats, rows))


@interceptable
def with_capacity(x: SparseTensor, capacity: int) -> SparseTensor:
    """Pad a tensor to a fixed number of rows, or cut its padding down to that number.

    This declares padding. Inside ``mx.compile``, a result whose size depends on traced values is
    then padded to its largest possible size, where it would otherwise be refused.

    Args:
        x: A sparse tensor.
        capacity: The number of rows, which must be at least that of the voxels.

    Returns:
        A tensor with a new identity and the same voxels, whose ``active_rows`` counts them.
    """
    geometry = layout_of(x).geometry
    return _kept(x, mx.arange(x.capacity, dtype=mx.int32), geometry.count, False, capacity)


@interceptable
def prune(x: SparseTensor, rows: mx.array) -> SparseTensor:
    """Keep the listed voxels, and drop the others.

    Args:
        x: A sparse tensor.
        rows: ``(M,)`` int32 numbers of the rows to keep, none of which may be padding.

    Returns:
        A tensor with a new identity, whose ``M`` rows are in the listed order.
    """
    return _kept(x, active_row_numbers(layout_of(x), rows), None, may_repeat=True)


@interceptable
def prune_mask(x: SparseTensor, mask: mx.array, *, capacity: int | None = None) -> SparseTensor:
    """Keep the voxels where a mask is true, and drop the others.

    Args:
        x: A sparse tensor of ``N`` rows.
        mask: ``(N,)`` bool. It must be false in padding.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.

    Returns:
        A tensor with a new identity, whose rows keep their order.
    """
    geometry = layout_of(x).geometry
    require_array(mask, "mask")
    if mask.shape != (x.capacity,) or mask.dtype != mx.bool_:
        raise ValueError(
            f"mask must be a boolean vector of shape ({x.capacity},), one value a row; "
            f"got {mask.dtype} of shape {mask.shape}."
        )
    active = geometry.cleared(mask, False)
    row = first_true(mask != active) if geometry.is_padded else None
    if row is not None:
        raise ValueError(
            f"mask selects the inactive row {row}; it must be false past the {geometry.size} "
            f"active rows."
        )
    return _kept(x, *true_rows(active), may_repeat=False, capacity=capacity)


@interceptable
def crop(
    x: SparseTensor, *, min_coord: PerAxis, max_coord: PerAxis, capacity: int | None = None
) -> SparseTensor:
    """Keep the voxels inside a box, which is measured in the tensor's own cells.

    Args:
        x: A sparse tensor.
        min_coord: The lowest cell to keep, as one int or one for each axis.
        max_coord: The highest cell to keep. It is included.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.

    Returns:
        A tensor with a new identity, whose rows keep their order.
    """
    geometry = layout_of(x).geometry
    low = per_axis(min_coord, x.ndim, name="min_coord")
    high = per_axis(max_coord, x.ndim, name="max_coord")
    if any(a > b for a, b in zip(low, high, strict=True)):
        raise ValueError(f"min_coord {low} must not exceed max_coord {high} on any axis.")
    cells = geometry.rows[:, 1:]
    inside = ((cells >= mx.array(low)) & (cells <= mx.array(high))).all(axis=1)
    return prune_mask(x, geometry.cleared(inside, False), capacity=capacity)


@interceptable
def topk_rows(x: SparseTensor, counts: Sequence[int], *, rho: float = 1.0) -> mx.array:
    """Choose the voxels with the highest scores in each batch item.

    Args:
        x: A sparse tensor with ``batch_counts``. Its channel 0 is the score.
        counts: How many voxels to choose from each item.
        rho: A factor on the counts. Item ``b`` gives up to ``int(counts[b] · rho)`` rows.

    Returns:
        int32 row numbers for `prune`. The items come in turn, each in ascending order of score.
    """
    layout = layout_of(x)
    if np.ndim(counts) != 1:
        raise ValueError(f"counts is {counts!r}; pass one number for each batch item.")
    wanted = np.asarray(counts).tolist()
    if layout.declared_batch_size != len(wanted):
        raise ValueError(
            f"counts has {len(wanted)} values, and x has batch_counts for "
            f"{layout.declared_batch_size or 'no'} items; they must have the same length."
        )
    if not 0 < rho < math.inf or min(wanted, default=0) < 0:
        raise ValueError(f"rho must be positive and counts non-negative, got {rho!r} and {wanted}.")
    batches = layout.geometry.read_batches()
    sizes = np.bincount(batches[(batches >= 0) & (batches < len(wanted))], minlength=len(wanted))
    places = [
        np.arange(end - min(int(count * rho), size), end)
        for count, size, end in zip(wanted, sizes, sizes.cumsum(), strict=True)
    ]
    if not sum(map(len, places)):
        return mx.zeros((0,), mx.int32)
    by_score = mx.argsort(mx.stop_gradient(x.feats[:, 0])).astype(mx.int32)
    _, order = backend.group_by(layout.geometry.batch_keys(len(wanted))[by_score], len(wanted))
    return mx.stop_gradient(by_score[order[mx.array(np.concatenate(places), mx.int32)]])
