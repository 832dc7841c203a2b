"""Which rows attend to which: those of a batch item, of a window, or of a patch along a curve."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import Groups, Segments
from mlx_lattice.backend.mlx_internals import search_sorted
from mlx_lattice.backend.primitives.morton import serial_order
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.layout import Layout

Windows = tuple[tuple[int, ...], tuple[int, ...]] | None
"""The size and the shift on each axis; None for whole batch items."""


class Drawn(NamedTuple):
    """One of several orders, chosen by a 0-d array, so that a compiled function draws anew."""

    names: Sequence[str]
    number: mx.array


def window_groups(queries: Geometry, keys: Geometry, windows: Windows) -> Groups:
    """The rows of both sets that lie in each window."""
    sides = [queries] if queries is keys else [queries, keys]
    rows = mx.concatenate([side.rows for side in sides])
    if windows is None:
        cells = mx.broadcast_to(rows[:, :1], rows.shape)
    else:
        moved = rows + mx.array((0, *windows[1]), mx.int64)
        cells = (moved // mx.array((1, *windows[0]))).astype(mx.int32)
    active = mx.concatenate([side.active_mask() for side in sides])
    numbers, total = backend.unique_rows(cells, active).inverse, rows.shape[0]
    asking = backend.segments_from_keys(numbers[: queries.capacity], total)
    if queries is keys:
        return backend.groups_of(asking, asking)
    return backend.groups_of(asking, backend.segments_from_keys(numbers[queries.capacity :], total))


def token_groups(queries: Geometry, items: int, length: int, mask: mx.array | None) -> Groups:
    """The rows of each batch item, with those of its ``length`` tokens that count."""
    numbers = mx.broadcast_to(mx.arange(items, dtype=mx.int32)[:, None], (items, length))
    numbers = numbers if mask is None else mx.where(mx.stop_gradient(mask), numbers, -1)
    tokens = backend.segments_from_keys(mx.stop_gradient(numbers.flatten()), items)
    return backend.groups_of(queries.batch_segments(items), tokens)


def _rows_along(geometry: Geometry, order: str) -> mx.array:
    return serial_order(geometry.rows, order, geometry.index.mask)


def _running(lengths: mx.array) -> mx.array:
    return mx.pad(mx.cumsum(lengths), (1, 0))


def _spread(offsets: mx.array, capacity: int) -> tuple[mx.array, mx.array]:
    """The run that each number lies in, and its place there. The last run takes those left over."""
    numbers = mx.arange(capacity, dtype=mx.int32)
    runs = mx.minimum(search_sorted(offsets[1:], numbers, side="right"), offsets.size - 2)
    return runs, numbers - offsets[runs]


def _patch_places(geometry: Geometry, items: int, size: int, filled_to: int) -> Groups:
    """The patches as places along a curve, which are the same for every curve."""
    capacity, starts = geometry.capacity, geometry.batch_segments(items).offsets
    if not (capacity and items):
        return backend.groups_of(geometry.batch_segments(0), geometry.batch_segments(0))
    size, filled_to = min(size, 2 * capacity), min(filled_to, capacity)
    counts = starts[1:] - starts[:-1]
    lengths = mx.where(
        counts > filled_to, (counts + filled_to - 1) // filled_to * filled_to, counts
    )
    filled_starts = _running(lengths)

    # The patches past the last are empty, since they start at the end of the last item.
    owners, numbers = _spread(
        _running((lengths + size - 1) // size), 2 * capacity // size + items + 1
    )
    firsts = numbers.astype(mx.int64) * size
    query_offsets = starts[owners] + mx.minimum(firsts, counts[owners]).astype(mx.int32)
    key_offsets = filled_starts[owners] + mx.minimum(firsts, lengths[owners]).astype(mx.int32)

    owners, places = _spread(filled_starts, 2 * capacity)
    sources = starts[owners] + mx.where(places < counts[owners], places, places - filled_to)
    keys = mx.where(places < lengths[owners], sources, -1)
    queries = mx.arange(capacity, dtype=mx.int32)
    return backend.groups_of(
        Segments(query_offsets, mx.where(queries < starts[-1], queries, -1), None, capacity),
        Segments(key_offsets, keys, None, capacity),
    )


def _patches_of(places: Groups, rows: mx.array) -> Groups:
    if places.is_idle:
        return places
    queries, keys = (
        Segments(side.offsets, mx.where(side.sources < 0, -1, rows[side.sources]), None, side.n_in)
        for side in (places.queries, places.keys)
    )
    return Groups(queries, keys, places.bounds)


def _named_patches(geometry: Geometry, order: str, *sizes: int) -> Groups:
    return _patches_of(geometry.cached(_patch_places, *sizes), geometry.cached(_rows_along, order))


def patch_groups(
    layout: Layout, order: str | Drawn, size: int, filled_to: int | None = None
) -> Groups:
    """Cut each batch item, in the order of a curve, into patches of ``size`` rows.

    An item of over ``filled_to`` rows, which is ``size`` by default, is first filled up to a
    multiple of that with the rows that come ``filled_to`` places earlier. Those are keys only.
    """
    geometry, sizes = layout.geometry, (layout.batch_size, size, filled_to or size)
    geometry.require_within_batch(layout.batch_size)
    if isinstance(order, str):
        return geometry.cached(_named_patches, order, *sizes)
    choices = mx.stack([geometry.cached(_rows_along, name) for name in order.names])
    return _patches_of(geometry.cached(_patch_places, *sizes), choices[order.number])
