"""Segment reductions and gathers, with gradients that need no floating-point atomics."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import follows_argument
from mlx_lattice.backend.primitives.autodiff import Operands, bilinear_jvp, differentiable
from mlx_lattice.backend.primitives.coordinates import group_by, neighbor_table
from mlx_lattice.backend.route import current_route
from mlx_lattice.backend.structures import (
    KernelMap,
    ParentLinks,
    Reduction,
    RowIndex,
    SearchedLinks,
    Segments,
    accumulator,
)

_GATHERED_ELEMENTS = 1 << 22


def segments_from_table(
    table: mx.array, n_in: int, weights: mx.array | None = None, places: RowIndex | None = None
) -> Segments:
    """Output ``s`` reads the rows ``table[s]``; a vector is a table of one column.

    Entries must be −1 or below ``n_in``. ``weights`` has the table's shape. For ``places`` see
    `Segments`.
    """
    width = table.shape[1] if table.ndim == 2 else 1
    offsets = mx.arange(table.shape[0] + 1, dtype=mx.int32)
    flat_weights = None if weights is None else weights.flatten()
    offsets = offsets if width == 1 else offsets * width
    return Segments(offsets, table.flatten(), flat_weights, n_in, width=width, places=places)


def segments_from_keys(keys: mx.array, n_out: int) -> Segments:
    """Input row ``i`` goes to output ``keys[i]``, which must be −1 or below ``n_out``."""
    offsets, order = group_by(keys, n_out)
    return Segments(offsets, order, None, keys.shape[0], keys=keys)


def _map_segments(kernel_map: KernelMap) -> Segments:
    if not isinstance(kernel_map.links, ParentLinks):
        places = None
        if isinstance(kernel_map.links, SearchedLinks):
            places = kernel_map.links.source if kernel_map.transposed else kernel_map.links.target
        return segments_from_table(neighbor_table(kernel_map), kernel_map.n_in, places=places)
    if kernel_map.transposed:
        return segments_from_table(kernel_map.links.parents, kernel_map.n_in)
    return segments_from_keys(kernel_map.links.parents, kernel_map.n_out)


def segments_from_map(kernel_map: KernelMap) -> Segments:
    """Each output reads its linked rows. `ParentLinks` cost nothing per tap. Cached."""
    return kernel_map.cached(_map_segments)


def _transpose(segments: Segments) -> Segments:
    if segments.keys is not None and segments.weights is None:
        return segments_from_table(segments.keys, segments.n_out)
    if segments.width == 1 and segments.weights is None:
        return segments_from_keys(segments.sources, segments.n_in)
    offsets, order = group_by(segments.sources, segments.n_in)
    if not order.size:
        return Segments(offsets, order, None, segments.n_out)
    weights = None if segments.weights is None else segments.weights[mx.stop_gradient(order)]
    return Segments(
        offsets, mx.where(order < 0, -1, segments.owners[order]), weights, segments.n_out
    )


def transposed(segments: Segments) -> Segments:
    """The same entries and weights, grouped by input row. Cached."""
    return segments.cached(_transpose)


def _transpose_mean(segments: Segments) -> Segments:
    """`transposed`, with each weight divided by its original segment's total."""
    back = transposed(segments)
    if not (back.sources.size and segments.n_out):
        return back
    totals = segment_reduce(mx.ones((segments.n_in, 1)), segments)[:, 0]
    shares = mx.where(totals != 0, 1 / totals, 0)[back.sources]
    weights = shares if back.weights is None else shares * back.weights
    return Segments(back.offsets, back.sources, weights, back.n_in, width=back.width)


def _reduce(values: mx.array, segments: Segments, mode: Reduction) -> mx.array:
    if not (values.size and segments.sources.size and segments.n_out):
        return mx.zeros((segments.n_out, values.shape[1]), values.dtype)
    return current_route(values.dtype).segment_reduce(values, segments, mode)


def _mean_gradient(cotangent: mx.array, segments: Segments) -> mx.array:
    if cotangent.dtype != mx.float64:
        return segment_reduce(cotangent, segments.cached(_transpose_mean))
    # The cached shares are float32.
    totals = segment_reduce(mx.ones((segments.n_in, 1), mx.float64), segments)
    return segment_reduce(cotangent / mx.where(totals != 0, totals, mx.inf), transposed(segments))


def segment_reduce(values: mx.array, segments: Segments, mode: Reduction = "sum") -> mx.array:
    """Differentiable `Route.segment_reduce` of ``(n_in, C)`` float values.

    A sum is differentiable in its weights too. Tied maxima share the gradient equally, and the
    tangent is that of the lowest tied row.
    """
    if mode == "sum" and follows_argument(segments.weights):
        return _weighted_sum(values, segments)

    def vjp(over: Segments, o: Operands, cotangents: Operands, outputs: Operands) -> Operands:
        if mode == "sum":
            return [segment_reduce(cotangents[0], transposed(over))]
        if mode == "mean":
            return [_mean_gradient(cotangents[0], over)]
        values, largest = mx.stop_gradient(o[0]), mx.stop_gradient(outputs[0])
        ties = mx.maximum(_match(values, over, largest, None), 1)
        return [_match(largest, transposed(over), values, cotangents[0] / ties)]

    def jvp(over: Segments, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        if mode != "max" or not (o[0].size and over.sources.size and over.n_out):
            return [segment_reduce(tangents[0], over, mode)]
        values = mx.stop_gradient(o[0])
        winners = _lowest_winners(
            values, over, mx.stop_gradient(segment_reduce(values, over, mode))
        )
        return [mx.take_along_axis(mx.pad(tangents[0], [(0, 1), (0, 0)]), winners, axis=0)]

    return differentiable(
        lambda over, o: [_reduce(o[0], over, mode)], (values,), segments, vjp=vjp, jvp=jvp
    )[0]


def _weighted_sum(values: mx.array, segments: Segments) -> mx.array:
    def vjp(over: Segments, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        return [segment_reduce(cotangents[0], transposed(over)), _dots(o[0], cotangents[0], over)]

    def product(over: Segments, left: mx.array, weights: mx.array) -> mx.array:
        return segment_reduce(left, reweighted(over, weights))

    return differentiable(
        lambda over, o: [_reduce(o[0], over, "sum")],
        (values, segments.weights),
        segments,
        vjp=vjp,
        jvp=bilinear_jvp(product),
    )[0]


def _dots(values: mx.array, cotangent: mx.array, segments: Segments) -> mx.array:
    """For each entry, the dot product of its input row and its output's cotangent."""
    if not (values.size and cotangent.size and segments.sources.size):
        return mx.zeros(segments.sources.shape)
    sources, owners = mx.stop_gradient(segments.sources), mx.stop_gradient(segments.owners)
    owners, wide = mx.minimum(owners, segments.n_out - 1), accumulator(values.dtype)
    step, pieces = max(_GATHERED_ELEMENTS // values.shape[1], 1), []
    for start in range(0, sources.size, step):
        rows, outputs = sources[start : start + step], owners[start : start + step]
        left, right = (mask_rows(side, rows >= 0) for side in (values[rows], cotangent[outputs]))
        pieces.append((left.astype(wide) * right).sum(axis=1))
    return mx.concatenate(pieces)


def reweighted(segments: Segments, weights: mx.array) -> Segments:
    """The same entries with other ``(E,)`` weights."""
    if weights is segments.weights:
        return segments
    shape: dict[str, Any] = {"width": segments.width, "places": segments.places}
    return Segments(segments.offsets, segments.sources, weights, segments.n_in, **shape)


def _lowest_winners(values: mx.array, segments: Segments, largest: mx.array) -> mx.array:
    """The lowest row that holds each maximum; ``n_in`` where none does."""
    sources, owners = segments.sources[:, None], mx.minimum(segments.owners, segments.n_out - 1)
    wins = mx.logical_and(sources >= 0, values[segments.sources] == largest[owners])
    none = mx.full(largest.shape, segments.n_in, mx.int32)
    return mx.stop_gradient(none.at[owners].minimum(mx.where(wins, sources, segments.n_in)))


def _match(
    values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
) -> mx.array:
    """`Route.segment_match`, differentiable in the payload."""

    def forward(over: Segments, o: Operands) -> list[mx.array]:
        if not (o[0].size and over.sources.size and over.n_out):
            return [mx.zeros(o[1].shape, accumulator(o[0].dtype))]
        return [current_route(o[0].dtype).segment_match(o[0], over, o[1], o[2])]

    def vjp(over: Segments, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        return [None, None, _match(o[1], transposed(over), o[0], cotangents[0])]

    return differentiable(
        forward,
        (values, wanted, payload),
        segments,
        vjp=vjp,
        jvp=lambda over, o, tangents: [_match(o[0], over, o[1], tangents[2])],
    )[0]


def gather_rows(values: mx.array, rows: mx.array | Segments) -> mx.array:
    """``values[rows]`` for ``(N, C)`` values of any dtype, with zeros where a row is −1.

    ``rows`` must be below ``N``. Pass them as `segments_from_table` to reuse what the gradient
    builds.
    """
    segments = rows if isinstance(rows, Segments) else segments_from_table(rows, values.shape[0])
    if mx.issubdtype(values.dtype, mx.floating):
        return segment_reduce(values, segments)
    if not values.size:
        return mx.zeros((segments.n_out, values.shape[1]), values.dtype)
    zero = mx.array(0, values.dtype)
    return mx.where(segments.sources[:, None] < 0, zero, values[segments.sources])


def mask_rows(values: mx.array, mask: mx.array, fill: float = 0) -> mx.array:
    """``values`` with ``fill`` in the rows where the ``(N,)`` mask is false.

    The gradient selects too. That of ``mx.where`` multiplies by the mask, which lets NaN through.
    """

    def forward(_: None, o: Operands) -> list[mx.array]:
        column = o[1].reshape(o[1].shape[0], *[1] * (o[0].ndim - 1))
        return [mx.where(column, o[0], mx.array(fill, o[0].dtype))]

    if not mx.issubdtype(values.dtype, mx.floating):
        return forward(None, (values, mask))[0]
    return differentiable(
        forward,
        (values, mask),
        vjp=lambda _, o, cotangents, __: [mask_rows(cotangents[0], o[1]), None],
        jvp=lambda _, o, tangents: [mask_rows(tangents[0], o[1])],
    )[0]
