"""Making sparse tensors from rows, from lists of samples and from dense arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.coords.manager import CoordinateManager
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import (
    PerAxis,
    check_fits,
    first_true,
    narrow,
    per_axis,
    require_array,
    require_choice,
)
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.joins import Merge, Merged, gather_filled, true_rows
from mlx_lattice.engine.layout import layout_for
from mlx_lattice.engine.padding import fitted
from mlx_lattice.ops.tensor.selection import with_capacity

__all__ = [
    "batched_coordinates",
    "from_dense",
    "sparse_collate",
    "sparse_collate_with_labels",
    "sparse_from_coordinates",
    "to_dense",
]


DuplicateReduction = Literal["none"] | Merge


@interceptable
def sparse_from_coordinates(
    coords: mx.array,
    feats: mx.array,
    *,
    stride: PerAxis = 1,
    batch_counts: Sequence[int] | None = None,
    duplicate_reduction: DuplicateReduction = "none",
    capacity: int | None = None,
) -> SparseTensor:
    """Build a sparse tensor from coordinates that may repeat.

    Merging is differentiable, and the voxels come in the order in which they first occur.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        feats: ``(N, C)`` features.
        stride: The size of a cell, by which the coordinates are already divided.
        batch_counts: The number of rows of each batch item, before merging.
        duplicate_reduction: How the features of equal coordinates merge: ``"first"``, ``"mean"``,
            ``"sum"`` or ``"max"``. With ``"none"`` the coordinates must be unique.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.
    """
    require_choice(duplicate_reduction, ("none", *get_args(Merge)), "duplicate_reduction")
    x = SparseTensor(coords, feats, stride, batch_counts=batch_counts)
    if duplicate_reduction == "none":
        return x if capacity is None else with_capacity(x, capacity)
    merged = Merged(layout_of(x).geometry.rows, capacity=capacity)
    return wrap(layout_of(x).derived(merged.geometry), merged.reduce(feats, duplicate_reduction))


def _as_array(value: Any, name: str) -> mx.array:
    if isinstance(value, np.ndarray):
        # mx.array would narrow int64 without a word.
        return mx.array(value, mx.int64) if value.dtype == np.int64 else mx.array(value)
    require_array(value, name)
    return value


def _stacked(
    samples: Sequence[Any], name: str, lengths: Sequence[int] | None = None
) -> list[mx.array]:
    """One array for each batch item, checked to concatenate without a change of dtype."""
    if not isinstance(samples, list | tuple) or not samples:
        raise ValueError(f"{name} must be a non-empty list with one array for each batch item.")
    if lengths is not None and len(samples) != len(lengths):
        raise ValueError(
            f"coords has {len(lengths)} batch items and {name} has {len(samples)}; they must have "
            f"the same length."
        )
    arrays = [_as_array(sample, f"{name}[{item}]") for item, sample in enumerate(samples)]
    for item, array in enumerate(arrays):
        if not array.ndim or (array.shape[1:], array.dtype) != (
            arrays[0].shape[1:],
            arrays[0].dtype,
        ):
            raise ValueError(
                f"{name}[{item}] is {array.dtype} of shape {array.shape}, and {name}[0] is "
                f"{arrays[0].dtype} of shape {arrays[0].shape}; all need one dtype and width."
            )
        if lengths is not None and array.shape[0] != lengths[item]:
            raise ValueError(
                f"coords[{item}] and {name}[{item}] must have the same row count, got "
                f"{lengths[item]} and {array.shape[0]}."
            )
    return arrays


def batched_coordinates(coords: Sequence[mx.array]) -> mx.array:
    """Concatenate the coordinates of samples, with each one's list position as its batch index.

    Args:
        coords: One ``(n, D)`` array for each sample, from MLX or NumPy, all of one dtype.

    Returns:
        An ``(N, 1 + D)`` array, the batch index first.
    """
    arrays = _stacked(coords, "coords")
    if arrays[0].ndim != 2:
        raise ValueError(f"coords[0] must have shape (n, D), got {arrays[0].shape}.")
    rows = [
        mx.pad(array, [(0, 0), (1, 0)], constant_values=item) for item, array in enumerate(arrays)
    ]
    return mx.concatenate(rows)


def sparse_collate(
    coords: Sequence[mx.array],
    feats: Sequence[mx.array],
    *,
    stride: PerAxis = 1,
    duplicate_reduction: DuplicateReduction = "none",
) -> SparseTensor:
    """Join samples, which may be empty, into one batch. The list position is the batch index.

    Args:
        coords: One ``(n, D)`` array of integer coordinates for each sample, from MLX or NumPy.
        feats: One ``(n, C)`` array of features for each sample.
        stride: The size of a cell, by which the coordinates are already divided.
        duplicate_reduction: How the features of equal coordinates merge: ``"first"``, ``"mean"``,
            ``"sum"`` or ``"max"``. With ``"none"`` the coordinates must be unique.

    Returns:
        A sparse tensor with ``batch_counts`` set.
    """
    rows = batched_coordinates(coords)
    lengths = [sample.shape[0] for sample in coords]
    return sparse_from_coordinates(
        rows,
        mx.concatenate(_stacked(feats, "feats", lengths)),
        stride=stride,
        batch_counts=lengths,
        duplicate_reduction=duplicate_reduction,
    )


def sparse_collate_with_labels(
    coords: Sequence[mx.array],
    feats: Sequence[mx.array],
    labels: Sequence[mx.array],
    *,
    stride: PerAxis = 1,
) -> tuple[SparseTensor, mx.array]:
    """Join labelled samples into one batch, as `sparse_collate` does.

    Args:
        coords: One ``(n, D)`` array of unique integer coordinates for each sample.
        feats: One ``(n, C)`` array of features for each sample.
        labels: One array of ``n`` labels for each sample.
        stride: The size of a cell, by which the coordinates are already divided.

    Returns:
        The sparse tensor, and the labels in the order of its rows.
    """
    x = sparse_collate(coords, feats, stride=stride)
    return x, mx.concatenate(_stacked(labels, "labels", x.batch_counts))


@interceptable
def from_dense(
    dense: mx.array,
    *,
    mask: mx.array | None = None,
    min_coord: PerAxis = 0,
    stride: PerAxis = 1,
    capacity: int | None = None,
) -> SparseTensor:
    """Make a sparse tensor of the cells of a dense array that have a non-zero channel.

    Args:
        dense: A ``(B, n₁, …, n_D, C)`` array, with the channels last as in ``mlx.nn``.
        mask: ``(B, n₁, …, n_D)`` bool, to choose the cells yourself.
        min_coord: The coordinates of the array's first cell.
        stride: The stride that the result is labelled with.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.

    Returns:
        The chosen cells, in the order of the array.
    """
    require_array(dense, "dense")
    if dense.ndim < 3:
        raise ValueError(f"dense must have shape (B, n₁, …, n_D, C), got {dense.shape}.")
    grid = dense.shape[:-1]
    mask = (dense != 0).any(axis=-1) if mask is None else mask
    require_array(mask, "mask")
    if mask.shape != grid or mask.dtype != mx.bool_:
        raise ValueError(f"mask must be bool of shape {grid}, got {mask.dtype} of {mask.shape}.")
    picks, count = true_rows(mask.flatten())
    if capacity is not None:
        picks, count = fitted(picks, count, capacity)
    steps = mx.array([max(prod(grid[axis + 1 :]), 1) for axis in range(len(grid))])
    corner = mx.array((0, *per_axis(min_coord, len(grid) - 1, name="min_coord")), mx.int64)
    cells = narrow(
        picks[:, None] // steps % mx.maximum(mx.array(grid), 1) + corner, "min_coord + index"
    )
    feats = backend.gather_rows(dense.reshape(prod(grid), dense.shape[-1]), picks)
    if capacity is None or count is None:
        geometry = Geometry.of_distinct(cells, count)
    else:
        geometry = Geometry.of_fitted(cells, count, mx.where(picks < 0, -1, mx.arange(picks.size)))
    identity = Identity.of_geometry(CoordinateManager(), geometry, stride)
    return wrap(layout_for(identity, grid[0]), feats)


@interceptable
def to_dense(
    x: SparseTensor, *, shape: PerAxis | None = None, min_coord: PerAxis = 0, fill: float = 0.0
) -> mx.array:
    """Scatter a sparse tensor into a dense array, with one element for each of its cells.

    Args:
        x: A sparse tensor. A voxel outside the array is an error, so `crop` first to drop it.
        shape: The spatial sizes ``(n₁, …, n_D)``. The default is just large enough.
        min_coord: The coordinates of the array's first cell.
        fill: The value of the empty cells.

    Returns:
        A ``(B, n₁, …, n_D, C)`` array.
    """
    layout = layout_of(x)
    geometry, corner = layout.geometry, per_axis(min_coord, x.ndim, name="min_coord")
    geometry.require_distinct()
    cells = geometry.cleared(geometry.rows - mx.array((0, *corner), mx.int64))
    if shape is None:
        known = backend.read_back(cells)
        if known is None:
            raise ValueError("shape is needed while mx.compile traces the coordinates; pass it.")
        shape = (known[: geometry.size, 1:].max(axis=0, initial=-1) + 1).tolist()
    grid = (layout.batch_size, *per_axis(shape, x.ndim, name="shape", minimum=0))
    row_bytes = x.channels * x.dtype.size + 8
    check_fits(f"A dense array of {grid} cells", prod(grid), row_bytes, "crop it or set min_coord")
    inside = ((cells >= 0) & (cells < mx.array(grid))).all(axis=1)
    outside = geometry.cleared(~inside, False)
    cells = backend.guarded(cells, outside, f"A row of coords lies outside the shape {grid}.")
    row = first_true(outside)
    if row is not None:
        raise ValueError(
            f"coords row {row}, {geometry.rows[row].tolist()}, lies outside {grid[0]} arrays of "
            f"shape {grid[1:]} from min_coord {corner}; change min_coord or shape, or crop first."
        )
    steps = mx.array([prod(grid[axis + 1 :]) for axis in range(len(grid))], mx.int64)
    places = mx.where(inside, (cells * steps).sum(axis=1), -1).astype(mx.int32)
    # Padding lands in a spare last cell.
    rows = mx.full(prod(grid) + 1, -1, mx.int32)
    if x.capacity:
        rows = rows.at[geometry.cleared(places, -1)].maximum(mx.arange(x.capacity, dtype=mx.int32))
    return gather_filled(x.feats, rows[:-1], fill).reshape(*grid, x.channels)
