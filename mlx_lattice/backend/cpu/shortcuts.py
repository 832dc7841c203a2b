"""The CPU route's kernels for `by_shortcut`, which says what each takes and gives."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.cpu.extension import native


def _concatenate(cotangent: mx.array | None, *parts: mx.array) -> list[mx.array]:
    if cotangent is None:
        return native.concatenate(parts)
    bounds = accumulate((part.shape[1] for part in parts), initial=0)
    return [cotangent[:, start:end] for start, end in pairwise(bounds)]


def _add(
    cotangent: mx.array | None, left: mx.array, right: mx.array, gate: mx.array | None
) -> list[Any]:
    unused = [None] * 5
    if cotangent is None:
        return [native.channel_combine((left, gate, *unused, right))]
    if gate is None:
        return [cotangent, cotangent, None]
    gated = native.channel_combine((cotangent, gate, *unused, None))
    return [gated, gated, mx.zeros_like(gate)]


def _permute(
    cotangent: mx.array | None, values: mx.array, order: mx.array, places: mx.array
) -> list[mx.array]:
    if cotangent is None:
        return native.take_rows(values, order)
    return [*native.take_rows(cotangent, places), mx.zeros_like(order), mx.zeros_like(places)]


def _cross_entropy(
    cotangent: mx.array | None, logits: mx.array, targets: mx.array
) -> list[mx.array]:
    results = native.cross_entropy(cotangent, logits, targets)
    has_labels = cotangent is not None and len(results) == 1
    return [*results, mx.zeros_like(targets)] if has_labels else results


SHORTCUTS: dict[str, Callable[..., Sequence[mx.array]]] = {
    "add": _add,
    "concatenate": _concatenate,
    "cross_entropy": _cross_entropy,
    "curve": native.curve,
    "group_norm": native.group_norm,
    "permute": _permute,
    "row_norm": native.row_norm,
}
