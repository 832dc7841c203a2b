"""Results whose size depends on values: exact, or padded where the caller has declared it.

``mx.compile`` and ``mx.vmap`` trace arrays whose values are unknown. Such a result can then only be
padded, and a mean over its features would differ from the eager one without a word.
"""

from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.engine.checks import check_fits


def require_declared(may_pad: bool) -> None:
    """Call this before a result is padded to an upper bound."""
    if not may_pad:
        raise ValueError(
            "The size of this result depends on values that mx.compile or mx.vmap is tracing, so "
            "it would have to be padded. Compute it outside that function, or declare the padding: "
            "pass capacity= or active_rows=, or call ops.with_capacity on the input."
        )


def fitted(picks: mx.array, count: mx.array | None, capacity: Any) -> tuple[mx.array, mx.array]:
    """The first ``count`` row numbers, then −1 up to ``capacity``; and that count."""
    if not hasattr(capacity, "__index__") or capacity < 0:
        raise ValueError(f"capacity is {capacity!r}; pass a number of rows.")
    capacity = int(capacity)
    check_fits("capacity", capacity, 64, "pass the most rows that the result can have")
    count = mx.array([picks.size]) if count is None else count
    known = backend.read_back(count)
    needed = "more" if known is None else known[0]
    message = f"capacity is {capacity}, but the result has {needed} rows; raise it."
    if known is not None and known[0] > capacity:
        raise ValueError(message)
    count = backend.guarded(mx.minimum(count, capacity), count > capacity, message)
    picks = mx.pad(picks[:capacity], (0, max(capacity - picks.size, 0)))
    return mx.where(mx.arange(capacity) < count, picks, -1), count
