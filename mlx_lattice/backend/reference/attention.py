"""Attention within groups, as dense attention on chunks of groups that have the same size."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.reference.oracle import matmul
from mlx_lattice.backend.structures import Attended, Groups, Scoring, accumulator

_SCORES_AT_ONCE = {mx.cpu: 1 << 20, mx.gpu: 1 << 25}
_FEWEST_QUERIES = 32

Take = Callable[[mx.array, mx.array], mx.array]
"""``(N, C)`` values at a vector of rows, with zeros where a row is −1."""


def _take(values: mx.array, rows: mx.array) -> mx.array:
    return mx.where(rows[:, None] < 0, 0, values[rows])


class Chunk(NamedTuple):
    """The ``(G, n)`` query rows and ``(G, m)`` key rows of some groups.

    If the sizes are traced, all entries form one group. The ``(1, n)`` and ``(1, m)`` owners then
    keep them apart, and rows may be −1.
    """

    queries: mx.array
    keys: mx.array
    owners: tuple[mx.array, mx.array] | None = None


def _buckets(groups: Groups) -> Iterator[Chunk]:
    queries, keys = groups.queries, groups.keys
    if groups.bounds is None:
        # Spare entries of both sides have the same owner, and must not meet.
        owners = mx.where(queries.sources < 0, -1, queries.owners)[None], keys.owners[None]
        yield Chunk(queries.sources[None], keys.sources[None], owners)
        return
    sizes = np.diff(groups.bounds)
    for shape in groups.shapes:
        starts = groups.bounds[:, :-1][:, (sizes[0] == shape[0]) & (sizes[1] == shape[1])]
        entries = (mx.array(a[:, None] + np.arange(n)) for a, n in zip(starts, shape, strict=True))
        yield Chunk(queries.sources[next(entries)], keys.sources[next(entries)])


def chunks(groups: Groups, most_pairs: int) -> Iterator[Chunk]:
    """All groups that have queries and keys, with about that many pairs of them in a chunk."""
    for queries, keys, owners in _buckets(groups):
        length = max(most_pairs // keys.shape[1], _FEWEST_QUERIES)
        count = max(length // queries.shape[1], 1)
        for some in (slice(start, start + count) for start in range(0, len(keys), count)):
            for run in (slice(at, at + length) for at in range(0, queries.shape[1], length)):
                yield Chunk(
                    queries[some, run], keys[some], owners and (owners[0][:, run], owners[1])
                )


def by_head(values: mx.array, rows: mx.array, heads: int, take: Take = _take) -> mx.array:
    """``(G, heads, n, width)`` for ``(G, n)`` rows."""
    return take(values, rows.flatten()).reshape(*rows.shape, heads, -1).swapaxes(1, 2)


def _by_row(pieces: mx.array) -> mx.array:
    return pieces.swapaxes(1, 2).flatten(0, 1).flatten(1)


def in_row_order(
    pieces: Sequence[mx.array], parts: Sequence[Chunk], n_rows: int, take: Take = _take
) -> mx.array:
    """Undo `by_head` for the queries of all chunks. Rows that are in none get zeros."""
    rows = mx.concatenate([part.queries.flatten() for part in parts])
    places = mx.full((n_rows + 1,), -1, mx.int32).at[rows].maximum(mx.arange(rows.size))[:-1]
    return take(mx.concatenate([_by_row(piece) for piece in pieces]), places)


def _scramble(bits: mx.array) -> mx.array:
    """The finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * mx.array(factor, mx.uint32)
    return bits ^ (bits >> 16)


def _dropped(weights: mx.array, chunk: Chunk, scoring: Scoring) -> mx.array:
    if scoring.seed is None:
        return weights
    queries, keys = (rows.astype(mx.uint32)[:, None] for rows in (chunk.queries, chunk.keys))
    heads = mx.arange(scoring.heads, dtype=mx.uint32)[:, None]
    streams = _scramble((queries * scoring.heads + heads) ^ scoring.seed)
    draws = _scramble(streams[..., None] + keys[:, None]) >> 8
    return weights * mx.stop_gradient(draws >= scoring.threshold) / (1 - scoring.dropout)


def _table_rows(chunk: Chunk, cells: mx.array, n_rows: int) -> mx.array:
    """``(G, n, m, D)``: the rows of the table that each pair adds up."""
    span = n_rows // cells.shape[1]
    offsets = cells[chunk.queries][:, :, None].astype(mx.int64) - cells[chunk.keys][:, None]
    places = mx.clip(offsets + span // 2, 0, span - 1).astype(mx.int32)
    return mx.stop_gradient(places + span * mx.arange(cells.shape[1]))


def _scores(
    queries: mx.array, keys: mx.array, chunk: Chunk, scoring: Scoring, take: Take
) -> mx.array:
    """``(G, heads, n, m)`` for operands that are `by_head`."""
    scores = matmul(queries * scoring.scale, keys.swapaxes(2, 3))
    if scoring.table is not None and scoring.cells is not None:
        rows = _table_rows(chunk, scoring.cells, len(scoring.table))
        biases = take(scoring.table, rows.flatten()).reshape(*rows.shape, -1)
        scores = scores + biases.sum(axis=3).transpose(0, 3, 1, 2)
    if chunk.owners:
        scores = mx.where(mx.stop_gradient(chunk.owners[1] == chunk.owners[0].T), scores, -mx.inf)
    return scores


def _read(
    chunk: Chunk, heads: int, take: Take, after: Any, *arrays: mx.array
) -> Iterator[mx.array]:
    """The chunk's keys and values, and then its queries' rows of the other arrays, `by_head`.

    Without something to come ``after``, MLX would start on all chunks, and hold all their scores.
    """
    for number, values in enumerate(arrays):
        rows = chunk.keys if number < 2 else chunk.queries
        ready: Any = mx.depends(values, after) if after else values
        yield by_head(ready, rows, heads, take).astype(accumulator(values.dtype))


def _all_chunks(groups: Groups, heads: int) -> list[Chunk]:
    return list(chunks(groups, _SCORES_AT_ONCE[mx.default_device().type] // heads))


def attention_forward(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    groups: Groups,
    scoring: Scoring,
    take: Take = _take,
) -> Attended:
    """See `Route`. With a differentiable ``take`` it has all derivatives, and holds all scores."""
    parts, results = _all_chunks(groups, scoring.heads), []
    last = None
    for chunk in parts:
        known, carried, asking = _read(chunk, scoring.heads, take, last, keys, values, queries)
        scores = _scores(asking, known, chunk, scoring, take)
        peaks = mx.stop_gradient(scores.max(axis=3, keepdims=True))
        is_alone = peaks == -mx.inf
        peaks = mx.where(is_alone, 0, peaks)
        weights = mx.exp(scores - peaks)
        totals = weights.sum(axis=3, keepdims=True) + is_alone
        piece = matmul(_dropped(weights, chunk, scoring), carried) / totals
        results.append([piece, (peaks + mx.log(totals)) / math.log(2)])
        last = results[-1] if take is _take else None
    out, log_totals = (
        in_row_order(each, parts, len(queries), take) for each in zip(*results, strict=True)
    )
    return Attended(out.astype(values.dtype), log_totals)


def attention_gradient(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    groups: Groups,
    scoring: Scoring,
    attended: Attended,
    cotangent: mx.array,
) -> list[mx.array]:
    """See `Route`."""
    learned = [] if scoring.table is None else [scoring.table]
    sums = [mx.zeros(a.shape, accumulator(values.dtype)) for a in (queries, keys, values, *learned)]
    for chunk in _all_chunks(groups, scoring.heads):
        known, carried, asking, pulling, out, log_totals = _read(
            chunk, scoring.heads, _take, sums, keys, values, queries, cotangent, *attended
        )
        weights = mx.exp(_scores(asking, known, chunk, scoring, _take) - log_totals * math.log(2))
        pulls = _dropped(matmul(pulling, carried.swapaxes(2, 3)), chunk, scoring)
        slopes = weights * (pulls - (pulling * out).sum(axis=3, keepdims=True))
        parts = (
            (chunk.queries, matmul(slopes, known) * scoring.scale),
            (chunk.keys, matmul(slopes.swapaxes(2, 3), asking) * scoring.scale),
            (chunk.keys, matmul(_dropped(weights, chunk, scoring).swapaxes(2, 3), pulling)),
        )
        for number, (rows, part) in enumerate(parts):
            sums[number] = sums[number].at[rows.flatten()].add(_by_row(part))
        if scoring.cells is not None:
            rows = _table_rows(chunk, scoring.cells, len(sums[3]))
            sums[3] = sums[3].at[rows].add(slopes.transpose(0, 2, 3, 1)[:, :, :, None])
    return [total.astype(values.dtype) for total in sums[:3]] + sums[3:]
