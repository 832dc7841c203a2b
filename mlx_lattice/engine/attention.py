"""Attention inside groups of rows, in memory that is linear in the rows.

Groups of like size are padded into dense buckets. A bucket is computed in chunks, one after
another, and its gradient computes each chunk's scores again instead of keeping them.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import Segments
from mlx_lattice.backend.primitives.autodiff import Operands, defined_by, differentiable, jvp_of

_SCORES_AT_ONCE = {mx.cpu: 1 << 20, mx.gpu: 1 << 25}
_FEWEST_QUERIES = 32
# Sizes within a bucket differ by less than this factor.
_BUCKET_GROWTH = 1.3


class Bucket(NamedTuple):
    """``groups`` groups, each padded to ``n_queries`` and ``n_keys`` rows.

    A query sees the keys of its own label, or all if its label is −1. Without query labels all are
    0, and without key labels nothing is masked.
    """

    groups: int
    n_queries: int
    n_keys: int
    query_labels: mx.array | None
    key_labels: mx.array | None


class Plan(NamedTuple):
    """The buckets, and the gathers that fill them and that put their results back in row order."""

    buckets: list[Bucket]
    queries: Segments
    keys: Segments
    results: Segments


def _members(groups: np.ndarray, n_groups: int) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
    """The size of each group, and a function from some groups to their rows, padded with −1."""
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(n_groups + 1))
    sizes = np.diff(starts)

    def table(chosen: np.ndarray) -> np.ndarray:
        places = np.arange(sizes[chosen].max())
        rows = order.take(starts[chosen, None] + places, mode="clip")
        return np.where(places < sizes[chosen, None], rows, -1)

    return sizes, table


def _traced_plan(query_groups: mx.array, key_groups: mx.array, n_groups: int) -> Plan:
    """With sizes unknown, one bucket holds all rows and the mask keeps the groups apart."""
    has_keys = mx.zeros((n_groups + 1,), mx.int32).at[key_groups].maximum(key_groups + 1) > 0
    query_groups = mx.where(has_keys[query_groups], query_groups, -1)
    queries, keys = (
        backend.segments_from_table(mx.where(side < 0, -1, mx.arange(side.size)), side.size)
        for side in (query_groups, key_groups)
    )
    bucket = Bucket(1, query_groups.size, key_groups.size, query_groups[None], key_groups[None])
    return Plan([bucket] if query_groups.size and key_groups.size else [], queries, keys, queries)


def plan_for(query_groups: mx.array, key_groups: mx.array, n_groups: int) -> Plan:
    """Each query attends to the keys of its group. Rows of group −1 take no part."""
    asked, known = backend.read_back(query_groups), backend.read_back(key_groups)
    if asked is None or known is None:
        return _traced_plan(query_groups, key_groups, n_groups)
    (n_asked, queries_of), (n_known, keys_of) = _members(asked, n_groups), _members(known, n_groups)
    (live,) = np.nonzero(n_asked * n_known)
    classes = np.ceil(np.emath.logn(_BUCKET_GROWTH, [n_asked[live], n_known[live]]))
    kinds = classes[0] * (classes.max(initial=0) + 1) + classes[1]
    buckets, query_rows, key_rows = [], [np.zeros(0, int)], [np.zeros(0, int)]
    for kind in np.unique(kinds):
        queries, keys = queries_of(live[kinds == kind]), keys_of(live[kinds == kind])
        labels = mx.array(np.minimum(keys, 0), mx.int32) if keys.min() < 0 else None
        buckets.append(Bucket(len(keys), queries.shape[1], keys.shape[1], None, labels))
        query_rows.append(queries.ravel())
        key_rows.append(keys.ravel())
    packed = np.concatenate(query_rows)
    slots = np.full(asked.size + 1, -1)
    slots[packed] = np.arange(packed.size)
    gathers = (
        (packed, asked.size),
        (np.concatenate(key_rows), known.size),
        (slots[:-1], packed.size),
    )
    backend.settle(buckets)
    return Plan(
        buckets, *(backend.segments_from_table(mx.array(r, mx.int32), n) for r, n in gathers)
    )


def _chunks(queries: mx.array, keys: mx.array) -> Iterator[tuple[slice, list[slice]]]:
    """Runs of groups, each with its runs of queries."""
    groups, n_queries, heads, width = queries.shape
    rows = _SCORES_AT_ONCE[mx.default_device().type] // (heads * keys.shape[1])
    # However many keys there are, the scores may take twice the room that the keys do.
    rows = max(rows, 2 * width, _FEWEST_QUERIES)
    runs = [slice(start, start + rows) for start in range(0, n_queries, rows)]
    step = max(rows // n_queries, 1)
    return ((slice(start, start + step), runs) for start in range(0, groups, step))


def _mask(labels: Operands, groups: slice, run: slice, after: Any) -> mx.array | None:
    if labels[1] is None:
        return None
    known = labels[1][groups, None, None, :]
    if labels[0] is None:
        return known == 0
    asked = _after(labels[0][groups, None, run, None], after)
    return (asked == known) | (asked < 0)


def _after(array: mx.array, earlier: Any) -> Any:
    """MLX would otherwise work on many chunks at once, and hold all of their scores."""
    return array if earlier is None else mx.depends(array, earlier)


def _attend_chunk(scale: float, mask: mx.array | None, *operands: mx.array) -> mx.array:
    by_head = (operand.swapaxes(1, 2) for operand in operands)
    return mx.fast.scaled_dot_product_attention(*by_head, scale=scale, mask=mask).swapaxes(1, 2)


def _forward(o: Operands, scale: float, *, in_turn: bool = True) -> mx.array:
    # MLX's attention on the CPU would round the scores to the operands' dtype.
    dtype = backend.accumulator(o[0].dtype) if mx.default_device() == mx.cpu else o[0].dtype
    results, last = [], None
    for groups, runs in _chunks(o[0], o[1]):
        keys, values = (_after(side[groups], last).astype(dtype) for side in o[1:3])
        pieces = []
        for run in runs:
            queries = _after(o[0][groups, run], last).astype(dtype)
            piece = _attend_chunk(scale, _mask(o[3:], groups, run, last), queries, keys, values)
            pieces.append(piece.astype(o[0].dtype))
            last = pieces[-1] if in_turn else None
        results.append(mx.concatenate(pieces, axis=1))
    return mx.concatenate(results)


def _backward(o: Operands, scale: float, *, in_turn: bool = True) -> list[mx.array]:
    """The gradients of queries, keys and values, from the operands and then the cotangent."""
    cotangent, wide, results = o[5], backend.accumulator(o[0].dtype), []
    last: Any = cotangent if in_turn else None
    for groups, runs in _chunks(o[0], o[1]):
        sides = [_after(side[groups], last).astype(wide) for side in o[1:3]]
        pieces: list[mx.array] = []
        totals: list[mx.array] = []
        for run in runs:
            queries, pulled = (_after(a[groups, run], last).astype(wide) for a in (o[0], cotangent))
            chunk = functools.partial(_attend_chunk, scale, _mask(o[3:], groups, run, last))
            _, (piece, *parts) = mx.vjp(chunk, [queries, *sides], [pulled])
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
            pieces.append(piece)
            last = [piece, *totals] if in_turn else None
        results.append([mx.concatenate(pieces, axis=1), *totals])
    return [mx.concatenate(list(parts)) for parts in zip(*results, strict=True)]


def _attend_bucket(operands: Operands, scale: float) -> mx.array:
    """Queries, keys and values of shape ``(groups, rows, heads, width)``, and then the labels."""

    # Chunks that wait for one another cannot be transformed, so other derivatives use plain ones.
    def vjp(_: None, o: Operands, cotangents: Operands, __: Operands) -> Operands:
        kernel = functools.partial(_backward, scale=scale)
        gradients = defined_by(functools.partial(kernel, in_turn=False), kernel, [*o, *cotangents])
        return [*gradients, None, None]

    def jvp(_: None, o: Operands, tangents: Operands) -> list[mx.array]:
        moving = [*tangents[:3], None, None]
        return jvp_of(lambda moved: [_forward(moved, scale, in_turn=False)], o, moving)

    return differentiable(lambda _, o: [_forward(o, scale)], operands, vjp=vjp, jvp=jvp)[0]


def _bucketed(
    feats: mx.array, rows: Segments, shapes: list[tuple[int, int]], heads: int
) -> list[mx.array]:
    ends = list(accumulate(groups * length for groups, length in shapes))
    packed = backend.gather_rows(feats, rows)
    parts = mx.split(packed, ends[:-1]) if len(shapes) > 1 else [packed]
    return [part.reshape(*shape, heads, -1) for part, shape in zip(parts, shapes, strict=True)]


def attend(
    plan: Plan, queries: mx.array, keys: mx.array, values: mx.array, heads: int, scale: float
) -> mx.array:
    """One row of attended values for each query; zeros for one that has no keys."""
    if not plan.buckets:
        return mx.zeros((queries.shape[0], values.shape[1]), queries.dtype)
    asked = [(bucket.groups, bucket.n_queries) for bucket in plan.buckets]
    known = [(bucket.groups, bucket.n_keys) for bucket in plan.buckets]
    operands = zip(
        _bucketed(queries, plan.queries, asked, heads),
        _bucketed(keys, plan.keys, known, heads),
        _bucketed(values, plan.keys, known, heads),
        [bucket.query_labels for bucket in plan.buckets],
        [bucket.key_labels for bucket in plan.buckets],
        strict=True,
    )
    results = [_attend_bucket(each, scale).reshape(-1, values.shape[1]) for each in operands]
    return backend.gather_rows(mx.concatenate(results), plan.results)
