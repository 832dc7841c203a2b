"""Attention within groups of rows. Its gradient is a kernel too; further derivatives are not."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import in_transform, read_back
from mlx_lattice.backend.primitives.autodiff import Operands, differentiable, jvp_of, vjp_of
from mlx_lattice.backend.primitives.segments import (
    gather_rows,
    segments_from_keys,
    segments_from_table,
)
from mlx_lattice.backend.reference.attention import attention_forward
from mlx_lattice.backend.route import current_route
from mlx_lattice.backend.structures import Attended, Groups, Scoring, Segments, accumulator


def groups_of(queries: Segments, keys: Segments) -> Groups:
    """Pair segments that skip no entry. Unless it is traced, this reads their offsets back."""
    bounds = read_back(mx.stack([queries.offsets, keys.offsets]))
    if bounds is None:
        return Groups(queries, keys, None)
    # Callers leave room for as many groups and entries as there could be.
    bounds = bounds[:, : int((bounds < bounds[:, -1:]).any(axis=0).sum()) + 1].copy()
    queries, keys = (
        Segments(mx.array(offsets), side.sources[: int(offsets[-1])], None, side.n_in)
        for side, offsets in zip((queries, keys), bounds, strict=True)
    )
    return Groups(queries, keys, bounds)


def _entries_by_row(side: Segments) -> Segments:
    return segments_from_keys(side.sources, side.n_in)


def _entry_of_row(side: Segments) -> Segments:
    # Spare entries land in a spare last row.
    entries = mx.arange(side.sources.size, dtype=mx.int32)
    table = mx.full((side.n_in + 1,), -1, mx.int32).at[side.sources].maximum(entries)
    return segments_from_table(table[:-1], entries.size)


def query_entries(groups: Groups) -> Segments:
    """The entry, if any, at which each row is a query. Cached."""
    return groups.queries.cached(_entry_of_row)


def key_entries(groups: Groups) -> Segments:
    """The entries at which each row is a key, over which its gradient is summed. Cached."""
    return groups.keys.cached(_entries_by_row)


def attention(
    queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
) -> mx.array:
    """Differentiable `Route.attention`."""
    dtype, (heads, scale, table, cells, dropout, seed) = values.dtype, scoring
    if groups.is_idle:
        return mx.zeros((len(queries), values.shape[1]), dtype)
    table = None if table is None else table.astype(accumulator(dtype))
    if not in_transform():
        scoring = scoring._replace(table=table)
        return current_route(dtype).attention(queries, keys, values, groups, scoring)

    # Operands start with the queries, keys, values and table, and then the cells and the seed.
    def arguments(over: Groups, o: Operands) -> tuple[Any, Any, Any, Groups, Scoring]:
        return (o[0], o[1], o[2], over, Scoring(heads, scale, o[3], o[4], dropout, o[5]))

    def defined(over: Groups, o: Operands, moved: Operands) -> list[mx.array]:
        return [attention_forward(*arguments(over, (*moved, *o[4:])), gather_rows).out]

    def defined_gradient(over: Groups, o: Operands, moved: Operands) -> list[mx.array]:
        """``moved`` ends with the cotangent."""
        gradients = vjp_of(lambda each: defined(over, o, each), moved[:4], moved[4:])
        return [gradient for gradient in gradients if gradient is not None]

    def gradient(over: Groups, o: Operands) -> Sequence[mx.array]:
        kernel = current_route(dtype).attention_gradient
        return kernel(*arguments(over, o), Attended(*o[7:]), o[6])

    def gradient_vjp(over: Groups, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        found = vjp_of(lambda each: defined_gradient(over, o, each), (*o[:4], o[6]), cotangents)
        return [*found[:4], None, None, found[4], None, None]

    def gradient_jvp(over: Groups, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        moving = (*tangents[:4], tangents[6])
        return jvp_of(lambda each: defined_gradient(over, o, each), (*o[:4], o[6]), moving)

    def vjp(over: Groups, o: Operands, cotangents: Operands, outputs: Operands) -> Operands:
        operands = (*o, cotangents[0], *map(mx.stop_gradient, outputs))
        found = differentiable(gradient, operands, over, vjp=gradient_vjp, jvp=gradient_jvp)
        return (*found, None, None, None)[:6]

    def jvp(over: Groups, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        (tangent,) = jvp_of(lambda each: defined(over, o, each), o[:4], tangents[:4])
        return [tangent, mx.zeros((len(tangent), heads), accumulator(dtype))]

    return differentiable(
        lambda over, o: current_route(dtype).attention_forward(*arguments(over, o)),
        (queries, keys, values, table, cells, seed),
        groups,
        vjp=vjp,
        jvp=jvp,
    )[0]
