"""A set of rows, the sets that kernels derive from it, and the maps between them, all cached.

Strong references point one way only, from a set to those derived from it, and maps hold arrays and
never a `Geometry`. So everything is freed with its last tensor, without the cycle collector.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap, ParentLinks, RowIndex, SearchedLinks, TableLinks, traces
from mlx_lattice.backend.mlx_internals import snapshot
from mlx_lattice.backend.route import place_in_cell
from mlx_lattice.backend.structures import Cached
from mlx_lattice.engine.caches import Caches
from mlx_lattice.engine.checks import (
    INT32_MAX,
    INT32_MIN,
    check_fits,
    first_true,
    narrow,
    read_count,
    require_batch_fits,
    validate_coords,
)
from mlx_lattice.engine.kernel import MAX_TAPS, Window
from mlx_lattice.engine.padding import require_declared

# A network fed its own output derives sets for ever. Every so many generations the link is weak,
# so that the first input does not keep them all.
_GENERATIONS_KEPT = 8
_MERGE_THEM = (
    "Coordinates must be unique; merge them with "
    "sparse_from_coordinates(..., duplicate_reduction='mean')."
)
_OVERFLOW = "The kernel takes a row of coords to a cell beyond the int32 range; move the origin."
_SMALLER_KERNEL = "use region='cross', a smaller kernel or fewer rows"


class Geometry(Cached):
    """Rows of int32 coordinates.

    Its caches belong to the tensors that lie on it, and to those of the set that it was derived
    from. A set that is only remembered, as the way back up from a coarser one, is just its rows.

    Attributes:
        rows: ``(N, 1 + D)``.
        count: ``(1,)``, the active count; None if all rows are active.
        size: That count as an int; None if it is traced.
        may_pad: Whether the caller has declared padding, so that results may have it too.
    """

    def __init__(
        self, index: RowIndex, size: int | None, *, distinct: bool, may_pad: bool = False
    ) -> None:
        self.rows, self.count, self.size = index.rows, index.count, size
        self.capacity = len(index)
        self.traced = index.traced
        self.is_padded = index.count is not None
        self.may_pad = may_pad or self.is_padded
        self._distinct = distinct
        self._generation = 0
        self._derived: weakref.WeakValueDictionary[Hashable, Geometry]
        self._derived = weakref.WeakValueDictionary()
        self._start_caches(index)

    @classmethod
    def of_coords(
        cls, coords: mx.array, active_rows: mx.array | None = None, name: str = "coords"
    ) -> Geometry:
        """A checked snapshot of a caller's arrays, which may hold duplicates."""
        validate_coords(coords, name=name, ndim=None)
        capacity = coords.shape[0]
        size = read_count(active_rows, capacity)
        count = None if size == capacity else snapshot(active_rows)
        rows = snapshot(coords)
        if count is not None and size is None:
            message = f"active_rows must be between 0 and the {capacity} rows."
            count = backend.guarded(
                mx.clip(count, 0, capacity), (count < 0) | (count > capacity), message
            )
            rows = (
                rows
                if rows.dtype == mx.int32
                else backend.mask_rows(rows, mx.arange(capacity) < count)
            )
        index = RowIndex(narrow(rows, name, size), count)
        if index.traced:
            traces.begin()
        return cls(index, size, distinct=False, may_pad=active_rows is not None)

    @classmethod
    def of_distinct(
        cls,
        rows: mx.array,
        count: mx.array | None = None,
        picks: mx.array | None = None,
        *,
        may_pad: bool = False,
    ) -> Geometry:
        """The first ``count`` of ``rows``, or of ``rows[picks]``, which are known to be distinct.

        This is the one read-back that a new set costs. If the count is traced, the padding stays.
        """
        capacity = (rows if picks is None else picks).shape[0]
        size = read_count(count, capacity)
        if size is None:
            require_declared(may_pad)
        if picks is not None:
            rows = mx.take(rows, picks[:size], axis=0) if capacity and size != 0 else rows[:0]
        elif size != capacity:
            rows = mx.contiguous(rows[:size])
        index = RowIndex(rows, count if size is None else None)
        return cls(index, size, distinct=True, may_pad=may_pad)

    @classmethod
    def of_fitted(cls, rows: mx.array, count: mx.array, picks: mx.array) -> Geometry:
        """The distinct ``rows[picks]`` with their padding, for picks that are `fitted`."""
        size = read_count(count, picks.size)
        index = RowIndex(backend.gather_rows(rows, picks), None if size == picks.size else count)
        return cls(index, size, distinct=True, may_pad=True)

    def _start_caches(self, index: RowIndex | None = None) -> Caches:
        # The set holds them itself until someone claims them.
        caches = Caches(self.rows, self.count, index)
        self._unclaimed: Caches | None = caches
        self._caches = weakref.ref(caches)
        return caches

    def claim(self) -> Caches:
        """The caches, which from now on live only as long as someone holds this result."""
        caches = self._caches() or self._start_caches()
        self._unclaimed = None
        return caches

    @property
    def _cache(self) -> dict[Hashable, Any]:  # type: ignore[override]
        return (self._caches() or self._start_caches()).contents.values

    @property
    def index(self) -> RowIndex:
        """The rows in the form in which routes search them."""
        return (self._caches() or self._start_caches()).contents.index

    @property
    def ndim(self) -> int:
        return self.rows.shape[1] - 1

    @property
    def most_active(self) -> int:
        """The active count, or its upper bound if it is traced."""
        return self.capacity if self.size is None else self.size

    def active_mask(self) -> mx.array:
        """``(N,)`` bool: false in the padding."""
        return self.cleared(mx.ones(self.capacity, mx.bool_), False)

    def exported(self, dtype: mx.Dtype = mx.int32) -> tuple[mx.array, mx.array]:
        """The coordinates and the active count, as objects that a caller may write to."""
        count = self.count
        active_rows = mx.array([self.capacity]) if count is None else snapshot(count)
        return snapshot(self.rows).astype(dtype), active_rows

    def cleared(self, values: mx.array, fill: Any = 0) -> mx.array:
        """Per-row ``values`` with ``fill`` in the padding, which keeps it from gradients too."""
        mask = self.index.mask if self.is_padded else None
        return values if mask is None else backend.mask_rows(values, mask, fill)

    def picked(
        self, rows: mx.array, count: mx.array | None, *, may_repeat: bool, is_fitted: bool = False
    ) -> Geometry:
        """The first ``count`` of the listed rows, as a new set."""
        if is_fitted and count is not None:
            picked = Geometry.of_fitted(self.rows, count, rows)
        else:
            picked = Geometry.of_distinct(self.rows, count, rows, may_pad=self.may_pad)
        picked._distinct = self._distinct and not may_repeat
        return picked

    def require_ndim(self, other: Geometry, name: str, other_name: str) -> None:
        if self.ndim != other.ndim:
            raise ValueError(
                f"{name} has {self.ndim} spatial axes and {other_name} has {other.ndim}; "
                f"they must have the same number."
            )

    def require_distinct(self) -> None:
        """Refuse duplicate active rows, once."""
        if self._distinct:
            return
        distinct = backend.count_distinct(self.index)
        if self.traced:
            active = self.capacity if self.count is None else self.count
            self.guard(distinct != active, f"coords has duplicate rows. {_MERGE_THEM}")
        elif read_count(distinct, self.capacity) != self.size:
            first = backend.lookup_rows(self.index, self.rows[: self.size])
            row = first_true(first != mx.arange(first.shape[0])) or 0
            raise ValueError(
                f"coords has duplicate rows: row {row} repeats row {first[row].item()}, "
                f"{self.rows[row].tolist()}. {_MERGE_THEM}"
            )
        self._distinct = True

    def guard(self, wrong: mx.array, message: str) -> None:
        """Make all that is computed from these traced rows from now on fail where ``wrong``."""
        self.rows = backend.guarded(self.rows, wrong, message)
        caches = self._caches() or self._start_caches()
        caches.contents.index = RowIndex(self.rows, self.count)

    def shared_with(self, target: Geometry) -> dict[Hashable, Any]:
        """A cache for one target, while that lives. Its values must refer to neither set."""
        return (self._caches() or self._start_caches()).contents.by_target.setdefault(target, {})

    def derive(self, key: Hashable, build: Callable[[], Geometry]) -> Geometry:
        """``build()``, cached under ``key``."""
        child = self._derived.get(key)
        if child is None:
            self.require_distinct()
            child = self._derived[key] = build()
            child._generation = (self._generation + 1) % _GENERATIONS_KEPT
        if child._generation:
            (self._caches() or self._start_caches()).contents.children[key] = child, child.claim()
        return child

    def coarsened(self, stride: tuple[int, ...]) -> Geometry:
        """The cells ``floor(row / stride)``, in first-seen order."""
        if not self.is_padded and set(stride) == {1}:
            return self

        def build() -> Geometry:
            if prod(stride) > INT32_MAX:
                cells = self.rows // mx.array((1, *stride), mx.int32)
                first_rows, _, count = backend.unique_rows(cells, self.index.mask)
                return Geometry.of_distinct(cells, count, first_rows, may_pad=self.may_pad)
            rows, links, count = backend.coarsen(self.index, stride)
            backend.settle(rows, links, count)
            child = Geometry.of_distinct(rows, count, may_pad=self.may_pad)
            self.shared_with(child)[stride] = links
            return child

        return self.derive(stride, build)

    def expanded(self, window: Window) -> Geometry:
        """Every coarse cell whose window holds one of these rows, in first-seen order."""
        if window.fills_cell and not any(window.start):
            return self.coarsened(window.stride)

        return self.derive(("expanded", window), lambda: self._expansion(window))

    def generated(self, window: Window) -> Geometry:
        """Every fine cell in the windows of these rows, in first-seen order."""

        def build() -> Geometry:
            child, back = self._generation_by(window)
            child.shared_with(self)[window] = back
            return child

        return self.derive(("generated", window), build)

    def _expansion(self, window: Window) -> Geometry:
        """Only taps with a row's own remainder by the stride lead to a cell, so only those try."""
        self._check_candidates(window)
        remainders, steps, is_tap = _taps_by_remainder(window)
        stride = mx.array((1, *window.stride), mx.int32)
        parents = self.rows // stride
        group = backend.lookup_rows(RowIndex(mx.array(remainders), None), self.rows % stride)
        reached = self.cleared(mx.array(is_tap)[group], False)
        limits = (INT32_MIN + steps.max(axis=1), INT32_MAX + steps.min(axis=1))
        lowest, highest = (mx.array(each.clip(INT32_MIN, INT32_MAX), mx.int32) for each in limits)
        overflows = ((parents < lowest[group]) | (parents > highest[group])).any(axis=1)
        cells = parents[:, None] - mx.array(steps.astype(np.int32))[group]
        return self._merge(cells, reached, self.cleared(overflows, False))[0]

    def _generation_by(self, window: Window) -> tuple[Geometry, KernelMap]:
        self._check_candidates(window)
        offsets = mx.array(np.pad(window.offsets, ((0, 0), (1, 0))), mx.int32)
        cells = self.rows[:, None] * mx.array((1, *window.stride), mx.int32) + offsets
        overflows = self.cleared(self._overflows(window), False)
        if self.is_padded or not window.is_disjoint:
            reached = self.cleared(mx.ones(cells.shape[:2], mx.bool_), False)
            child, inverse = self._merge(cells, reached, overflows)
            table = TableLinks(inverse.reshape(cells.shape[:2]))
            traced = not backend.settle(table)
            return child, KernelMap(table, child.capacity, self.capacity, window.volume, traced)
        self._refuse_overflow(first_true(overflows))
        cells = backend.guarded(cells, overflows, _OVERFLOW)
        child = Geometry.of_distinct(cells.flatten(0, 1), may_pad=self.may_pad)
        shape = (self.capacity, window.volume)
        links = ParentLinks(*(_grid_axis(shape, axis) for axis in (0, 1)))
        return child, child._kernel_map(links, self, window)

    def _check_candidates(self, window: Window) -> None:
        window.check_volume()
        what = f"The support of {self.capacity:,} rows × {window.volume:,} taps"
        check_fits(what, self.capacity * window.volume, 16 * (1 + self.ndim), _SMALLER_KERNEL)

    def _overflows(self, window: Window) -> mx.array:
        """The rows whose window leaves int32."""
        axes = list(zip(window.start, window.end, window.stride, strict=True))
        lowest = [max(-((start - INT32_MIN) // s), INT32_MIN) for start, _, s in axes]
        highest = [min((INT32_MAX - end) // s, INT32_MAX) for _, end, s in axes]
        cells = self.rows[:, 1:]
        return ((cells < mx.array(lowest)) | (cells > mx.array(highest))).any(axis=1)

    def _refuse_overflow(self, row: int | None) -> None:
        if row is not None:
            raise ValueError(
                f"The kernel takes coords row {row}, {self.rows[row].tolist()}, to a cell that "
                f"overflows the int32 range; move the origin closer or use larger voxels."
            )

    def _merge(
        self, cells: mx.array, reached: mx.array, overflows: mx.array
    ) -> tuple[Geometry, mx.array]:
        """The distinct ``(N, K, 1 + D)`` cells, and each one's place among them."""
        flat, mask = cells.flatten(0, 1), mx.logical_and(reached, ~overflows[:, None]).flatten()
        first_rows, inverse, count = backend.unique_rows(flat, mask)
        # The verdict on overflow travels with the count, which saves a wait for the device.
        verdict = backend.read_back(mx.where(overflows.any(), -1, count))
        if verdict is None:
            count = backend.guarded(count, overflows, _OVERFLOW)
            child = Geometry.of_distinct(flat, count, first_rows, may_pad=self.may_pad)
        else:
            self._refuse_overflow(first_true(overflows) if verdict[0] < 0 else None)
            child = Geometry.of_distinct(
                flat, picks=first_rows[: int(verdict[0])], may_pad=self.may_pad
            )
        return child, inverse

    def map_to(self, target: Geometry, window: Window) -> KernelMap:
        """The map that reads our rows, the fine side of ``window``, and writes ``target``'s."""
        maps = self.shared_with(target)
        if window not in maps:
            self.require_distinct()
            target.require_distinct()
            # A freed map is built as it was at first, since another form could round differently.
            if target._derived.get(("generated", window)) is self:
                maps[window] = target._generation_by(window)[1]
            else:
                maps[window] = self._kernel_map(self._links(target, window), target, window)
        return maps[window]

    def _kernel_map(self, links: Any, target: Geometry, window: Window) -> KernelMap:
        if isinstance(links, ParentLinks):
            backend.settle(links)
        traced = self.traced or target.traced
        return KernelMap(links, self.capacity, target.capacity, window.volume, traced)

    def _links(self, target: Geometry, window: Window) -> ParentLinks | SearchedLinks:
        if not (window.fills_cell or (window.is_disjoint and prod(window.stride) <= MAX_TAPS)):
            window.check_volume()
            rows = max(self.capacity, target.capacity)
            what = f"A relation of {rows:,} rows × {window.volume:,} taps"
            check_fits(what, rows * window.volume, 4, _SMALLER_KERNEL)
            return SearchedLinks(self.index, target.index, window.offsets, window.stride)
        known = None if any(window.start) else self.shared_with(target).get(window.stride)
        parents, places = known or self._cells_in(target, window)
        if window.fills_cell:
            return ParentLinks(parents, places)
        tap_at = np.full(window.stride, -1, np.int32)
        tap_at[tuple((window.offsets - window.start).T)] = np.arange(window.volume)
        taps = mx.array(tap_at.ravel())[mx.where(parents < 0, 0, places)]
        return ParentLinks(mx.where(taps < 0, -1, parents), mx.maximum(taps, 0))

    def _cells_in(self, target: Geometry, window: Window) -> ParentLinks:
        """Each row's cell among the target's, by one lookup, and its place in that cell."""
        stride = mx.array((1, *window.stride), mx.int64)
        moved = self.rows - mx.array((0, *window.start), mx.int64)
        cells = moved // stride
        narrowed = cells.astype(mx.int32)
        parents = backend.lookup_rows(target.index, narrowed)
        parents = self.cleared(mx.where((cells == narrowed).all(axis=1), parents, -1), -1)
        if prod(window.stride) > INT32_MAX:
            # No weight has this many taps, and pooling does not ask for them.
            return ParentLinks(parents, mx.zeros_like(parents))
        return ParentLinks(parents, place_in_cell((moved % stride)[:, 1:], window.stride))

    def read_batches(self) -> np.ndarray:
        """The batch column of the active rows, on the host."""
        if self.traced:
            raise ValueError(
                "Rows per batch item are unknown while mx.compile traces the coordinates; ask "
                "outside the compiled function, or pass batch_counts or batch_size."
            )
        return np.asarray(self.rows)[: self.size, 0]

    @functools.cached_property
    def batch_span(self) -> int:
        """The largest active batch index plus one."""
        return int(self.read_batches().max(initial=-1)) + 1

    def batch_keys(self, batch_size: int) -> mx.array:
        """Each row's batch index; −1 for padding and for batches outside ``0..batch_size-1``."""
        batch = self.rows[:, 0]
        return self.cleared(mx.where((batch < 0) | (batch >= batch_size), -1, batch), -1)

    def batch_segments(self, batch_size: int) -> backend.Segments:
        """The active rows of each batch item."""
        require_batch_fits(batch_size)
        return self.cached(_batch_segments, batch_size)

    def require_within_batch(self, batch_size: int) -> None:
        """Refuse an active row that belongs to none of the items."""
        row = self.cached(_first_outside_batch, batch_size)
        if row is not None:
            raise ValueError(
                f"coords row {row} has batch index {self.rows[row, 0].item()}, but the batch has "
                f"{batch_size} items, numbered from 0; correct the index or batch_counts."
            )


def _taps_by_remainder(window: Window) -> tuple[np.ndarray, np.ndarray, Any]:
    """The ``G`` remainders of the offsets by the stride, and the quotients of each, in tap order.

    The quotients are ``(G + 1, M, 1 + D)``, with a mask of those in use. The last group is empty.
    """
    quotients, remainders = np.divmod(np.pad(window.offsets, ((0, 0), (1, 0))), (1, *window.stride))
    distinct, groups, counts = np.unique(remainders, False, True, True, axis=0)
    is_tap = np.arange(counts.max()) < np.append(counts, 0)[:, None]
    steps = np.zeros((*is_tap.shape, quotients.shape[1]), np.int64)
    steps[is_tap] = quotients[np.argsort(groups.ravel(), kind="stable")]
    return distinct.astype(np.int32), steps, is_tap


def _first_outside_batch(geometry: Geometry, batch_size: int) -> int | None:
    wrong = geometry.cleared(geometry.batch_keys(batch_size) < 0, False)
    if geometry.traced:
        geometry.guard(wrong, f"coords has a batch index outside the {batch_size} items.")
    return first_true(wrong)


def _batch_segments(geometry: Geometry, batch_size: int) -> backend.Segments:
    return backend.segments_from_keys(geometry.batch_keys(batch_size), batch_size)


def _grid_axis(shape: tuple[int, int], axis: int) -> mx.array:
    numbers = mx.arange(shape[axis], dtype=mx.int32)
    return mx.broadcast_to(mx.expand_dims(numbers, 1 - axis), shape).flatten()
