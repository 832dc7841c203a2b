"""Placing float points on the lattice: their cells, and the weights of the corners around them."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import traces
from mlx_lattice.backend.mlx_internals import (
    follows_argument,
    has_captured_argument,
    in_gradient_rule,
    snapshot,
)
from mlx_lattice.engine.checks import (
    INT32_MAX,
    check_fits,
    first_true,
    read_count,
    require_batch_fits,
)
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.joins import Merged
from mlx_lattice.engine.layout import Layout

Points = mx.array | np.ndarray
FloatPerAxis = float | Sequence[float]
"""One number for every axis, or one for each."""


class Located(NamedTuple):
    """``(P, 1 + D)`` cells, ``(P, D)`` float32 places in them, and which points are active."""

    cells: mx.array
    fractions: mx.array
    mask: mx.array | None

    def coarsened(self, stride: tuple[int, ...]) -> Located:
        """The same points in cells of shape ``stride``."""
        if set(stride) == {1}:
            return self
        divisor = mx.array((1, *stride), mx.int32)
        inside = (self.cells % divisor)[:, 1:] + self.fractions
        return Located(self.cells // divisor, inside / divisor[1:], self.mask)


def floats_per_axis(
    value: Any, ndim: int, name: str, *, positive: bool = False
) -> tuple[float, ...]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    values = plain if isinstance(plain, list | tuple) else [plain] * ndim
    lowest = 0 if positive else -math.inf
    valid = all(isinstance(v, int | float | np.number) and lowest < v < math.inf for v in values)
    if len(values) != ndim or not valid:
        kind = "positive" if positive else "finite"
        raise ValueError(f"{name} is {value!r}; pass a {kind} number or {ndim} of them.")
    return tuple(map(float, values))


def is_float64(points: Points) -> bool:
    return points.dtype == (mx.float64 if isinstance(points, mx.array) else np.float64)


def frozen_points(points: Any) -> Any:
    """A caller's points, of any array library, in a copy that a later write does not reach."""
    return snapshot(points) if isinstance(points, mx.array) else copy.copy(points)


def check_points(points: Any, width: int | None, name: str = "points") -> None:
    """Refuse all but a float32 or float64 matrix, from MLX or NumPy, of ``width`` columns."""
    if not isinstance(points, mx.array | np.ndarray):
        raise ValueError(f"{name} is a {type(points).__name__}; pass an MLX or NumPy array.")
    if points.ndim != 2 or (points.shape[1] < 2 if width is None else points.shape[1] != width):
        raise ValueError(f"{name} must have shape (P, {width or '1 + D'}), got {points.shape}.")
    single = mx.float32 if isinstance(points, mx.array) else np.float32
    if points.dtype != single and not is_float64(points):
        raise ValueError(f"{name} must be float32 or float64, got {points.dtype}; cast them.")


def _batch_column(batch_indices: Points | None, count: int) -> mx.array:
    if batch_indices is None:
        return mx.zeros((count, 1), mx.int32)
    given = batch_indices
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu":
        given = (
            mx.array(given.astype(np.int32)) if abs(given).max(initial=0) <= INT32_MAX else given
        )
    if not (isinstance(given, mx.array) and given.shape == (count,) and given.dtype == mx.int32):
        found = f"{given.dtype} of shape {given.shape}" if hasattr(given, "dtype") else type(given)
        raise ValueError(f"batch_indices must be int32 with shape ({count},), got {found}.")
    return mx.stop_gradient(given)[:, None]


def _floor(
    points: Points, voxel_size: Sequence[float], origin: Sequence[float], shift: float
) -> tuple[mx.array, mx.array, mx.array]:
    """Each point's cell, its place in it, and whether that cell fits int32."""
    on_host = is_float64(points)
    xp: Any = np if on_host else mx
    values = np.asarray(points) if on_host else mx.stop_gradient(mx.array(points))
    with np.errstate(all="ignore"):
        scaled = (values - xp.array(origin) if any(origin) else values) / xp.array(voxel_size)
        scaled = scaled + shift if shift else scaled
        floor = xp.floor(scaled)
        fits = ((floor >= -(2.0**31)) & (floor < 2.0**31)).all(axis=1)
        fractions = xp.where(fits[:, None], scaled - floor, 0).astype(xp.float32)
        cells = xp.where(fits[:, None], floor, 0).astype(xp.int32)
    return mx.array(cells), mx.array(fractions), mx.array(fits)


def _following(
    fractions: mx.array, points: Any, voxel_size: Sequence[float], first: int = 0
) -> mx.array:
    """The same places in cells, with their derivative by the points' columns from ``first`` on."""
    if not follows_argument(points):
        return fractions
    single = points.astype(mx.float32, stream=mx.cpu if is_float64(points) else None)[:, first:]
    single = backend.mask_rows(single, mx.isfinite(single).all(axis=1))
    return fractions + (single - mx.stop_gradient(single)) / mx.array(list(voxel_size))


def locate(
    points: Points,
    voxel_size: FloatPerAxis = 1.0,
    origin: FloatPerAxis = 0.0,
    batch_indices: Points | None = None,
    active_rows: mx.array | None = None,
    *,
    shift: float = 0.0,
    name: str = "points",
) -> Located:
    """The cells ``floor((point - origin) / voxel_size + shift)``, in the points' own precision.

    float64 is worked on the host, since a GPU has none. A point that is NaN or beyond int32 is an
    error.
    """
    count, ndim = points.shape
    sizes = floats_per_axis(voxel_size, ndim, "voxel_size", positive=True)
    cells, fractions, fits = _floor(points, sizes, floats_per_axis(origin, ndim, "origin"), shift)
    fractions = _following(fractions, points, sizes)
    cells = mx.concatenate([_batch_column(batch_indices, count), cells], axis=1)
    size = read_count(active_rows, count)
    mask = None if size == count or active_rows is None else mx.arange(count) < active_rows
    wrong = ~fits if mask is None else mx.logical_and(mask, ~fits)
    if not backend.settle(wrong):
        traces.begin()
        message = f"{name} must be finite, and their voxels within the int32 range."
        return Located(backend.guarded(cells, wrong, message), fractions, mask)
    row = first_true(wrong)
    if row is not None:
        point = np.asarray(points)[row]
        if not np.isfinite(point).all():
            raise ValueError(
                f"{name} must be finite, but row {row} is {point.tolist()}; drop the rows that "
                f"hold NaN or infinity."
            )
        raise ValueError(
            f"{name} row {row} is {point.tolist()}, whose voxel at voxel_size {voxel_size} "
            f"overflows the int32 range; set origin near the points or use larger voxels."
        )
    return Located(cells, fractions, mask)


class Tether:
    """Keeps a checkpoint from losing the gradient by a field's points, which it does not see.

    An array of the field that is `tied` makes MLX run the checkpoint again for that gradient, and
    `require_reachable` then refuses.
    """

    def __init__(self, located: Located) -> None:
        is_learned = not in_gradient_rule() and has_captured_argument(located.fractions, ())
        self._zero = located.fractions[:0].sum() if is_learned else None

    def tied(self, array: mx.array) -> mx.array:
        return array if self._zero is None else array + self._zero.astype(array.dtype)

    def require_reachable(self) -> None:
        if self._zero is not None and in_gradient_rule():
            raise ValueError(
                "A TensorField whose points are being differentiated was made outside a "
                "checkpointed function and is used inside it. Pass the points, and make it inside."
            )


def corners(located: Located) -> tuple[mx.array, mx.array, mx.array]:
    """The ``2^D`` cells around each point, first axis fastest; their weights; which are valid."""
    count, ndim = located.fractions.shape
    what = f"A table of {count:,} points × 2^{ndim} corners"
    check_fits(what, max(count, 1) << ndim, 8 * (2 + ndim), "use fewer points at a time")
    bits = (np.arange(1 << ndim)[:, None] >> np.arange(ndim)) & 1
    steps = mx.array(np.pad(bits, ((0, 0), (1, 0))), mx.int32)
    weights = mx.ones((count, 1))
    for axis in range(ndim):
        fraction = located.fractions[:, axis, None]
        weights = mx.concatenate([weights * (1 - fraction), weights * fraction], axis=1)
    valid = mx.ones((count, 1), mx.bool_)
    for axis in range(1, 1 + ndim):
        has_room = located.cells[:, axis, None] != INT32_MAX
        valid = mx.concatenate([valid, mx.logical_and(valid, has_room)], axis=1)
    if located.mask is not None:
        valid = mx.logical_and(valid, located.mask[:, None])
    return located.cells[:, None] + steps, weights, valid


def containing_rows(located: Located, geometry: Geometry) -> mx.array:
    """``(P,)``: the row of each point's own cell, or −1."""
    geometry.require_distinct()
    rows = backend.lookup_rows(geometry.index, located.cells)
    return rows if located.mask is None else mx.where(located.mask, rows, -1)


def corner_rows(located: Located, geometry: Geometry) -> tuple[mx.array, mx.array]:
    """``(P, 2^D)`` rows and multilinear weights; −1 and 0 for an absent corner."""
    geometry.require_distinct()
    cells, weights, valid = corners(located)
    rows = backend.lookup_rows(geometry.index, cells.flatten(0, 1)).reshape(valid.shape)
    rows = mx.where(valid, rows, -1)
    return rows, mx.where(rows < 0, 0, weights)


def infer_batch_size(geometry: Geometry, batch_size: int | None) -> int | None:
    """The stated batch size, checked; or else the largest batch index plus one, if it is known."""
    if batch_size is not None and not (
        isinstance(batch_size, int | np.integer) and batch_size >= 0
    ):
        raise ValueError(f"batch_size is {batch_size!r}; pass a non-negative int.")
    require_batch_fits(batch_size or 0)
    if geometry.traced:
        return batch_size
    needed = geometry.batch_span
    if batch_size is not None and batch_size < needed:
        raise ValueError(
            f"batch_size is {batch_size}, but batch index {needed - 1} occurs; raise it."
        )
    return needed if batch_size is None else int(batch_size)


def locate_batched(
    coords: Points, voxel_size: FloatPerAxis = 1.0, origin: FloatPerAxis = 0.0, name: str = "coords"
) -> Located:
    """`locate` for ``(N, 1 + D)`` floats whose first column is the batch index."""
    check_points(coords, None, name)
    values = np.asarray(coords) if is_float64(coords) else coords
    batch = locate(values[:, :1], name=f"the batch column of {name}")
    wrong = batch.fractions[:, 0] != 0
    row = first_true(wrong)
    if row is not None:
        raise ValueError(
            f"{name} row {row} has batch index {values[row, 0].item()}; the first column must "
            f"hold whole batch indices, before the positions."
        )
    indices = backend.guarded(
        batch.cells[:, 1], wrong, f"{name} must start with whole batch indices."
    )
    located = locate(values[:, 1:], voxel_size, origin, indices, name=name)
    if not is_float64(coords):
        return located
    sizes = floats_per_axis(voxel_size, coords.shape[1] - 1, "voxel_size")
    return located._replace(fractions=_following(located.fractions, coords, sizes, 1))


def point_reader(located: Located, layout: Layout, *, linear: bool) -> backend.Segments:
    """The rows that each point reads: those of its corners if ``linear``, or else its own."""
    geometry, ndim = layout.geometry, located.fractions.shape[1]
    if ndim != geometry.ndim:
        raise ValueError(
            f"The points have {ndim} spatial axes after the batch column, and the tensor has "
            f"{geometry.ndim}; they must have the same number."
        )
    located = located.coarsened(layout.stride)
    if not linear:
        return backend.segments_from_table(containing_rows(located, geometry), geometry.capacity)
    rows, weights = corner_rows(located, geometry)
    places = backend.RowIndex(located.cells)
    return backend.segments_from_table(rows, geometry.capacity, weights, places)


def interpolated(feats: mx.array, reader: backend.Segments, *, normalize: bool) -> mx.array:
    """What the points of ``reader`` read; with ``normalize``, by weights that add up to 1."""
    return backend.segment_reduce(feats, reader.cached(_normalized) if normalize else reader)


def _normalized(reader: backend.Segments) -> backend.Segments:
    assert reader.weights is not None and reader.width
    weights = backend.mask_rows(reader.weights, reader.sources >= 0).reshape(-1, reader.width)
    totals = weights.sum(axis=1, keepdims=True)
    return backend.reweighted(reader, (weights / mx.where(totals == 0, 1, totals)).flatten())


def corner_cells(
    located: Located, capacity: int | None = None
) -> tuple[Geometry, backend.Segments]:
    """The distinct corners of the points, and the weighted points that each one receives."""
    cells, weights, valid = corners(located)
    wrong = (
        ~valid.all(axis=1)
        if located.mask is None
        else mx.logical_and(~valid.all(axis=1), located.mask)
    )
    cells = backend.guarded(cells, wrong, "A corner overflows the int32 range; move the origin.")
    row = first_true(wrong)
    if row is not None:
        raise ValueError(f"A corner of point {row} overflows the int32 range; move the origin.")
    merged = Merged(cells.flatten(0, 1), valid.flatten(), capacity=capacity)
    table = merged.inverse.reshape(valid.shape)
    reader = backend.segments_from_table(table, merged.geometry.capacity, weights)
    return merged.geometry, backend.transposed(reader)
