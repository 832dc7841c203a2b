"""Voxelising and collating, which run in NumPy so that they work in a forked data loader.

Their results are MLX arrays, or those of the library that `results_in` has named.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.compat.arrays import as_array


class Library(NamedTuple):
    """What is needed of an array library. ``array`` takes the values, and their name for errors."""

    array: Callable[[Any, str], Any]
    concatenate: Callable[..., Any]
    stack: Callable[..., Any]


_MLX = Library(as_array, mx.concatenate, mx.stack)
_chosen: ContextVar[Library | None] = ContextVar("library", default=None)


def library() -> Library:
    return _chosen.get() or _MLX


@contextmanager
def results_in(other: Library) -> Iterator[None]:
    token = _chosen.set(other)
    try:
        yield
    finally:
        _chosen.reset(token)


def result(values: Any) -> Any:
    return library().array(values, "The result")


def with_batch_column(samples: list[Any]) -> Any:
    """Samples of ``(n, D)`` coordinates as ``(N, 1 + D)``, numbered by their place in the list."""
    shapes = [tuple(sample.shape) for sample in samples]
    if any(len(shape) != 2 or shape[1] != shapes[0][-1] for shape in shapes):
        raise ValueError(f"The coordinates have the shapes {shapes}; all need (n, D), with one D.")
    items = np.repeat(np.arange(len(samples), dtype=np.int32), [rows for rows, _ in shapes])
    rows, column = library().concatenate(samples), result(items[:, None])
    return library().concatenate([column, rows], 1)


def _sorted_order(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of some rows, and which of them differ from the row before."""
    columns = np.ascontiguousarray(cells.T, np.int64)
    columns -= columns.min(axis=1, keepdims=True)
    spans, bits = (columns.max(axis=1) + 1).tolist(), len(cells).bit_length()
    if prod(spans) << bits >= 1 << 63:
        order = np.lexsort(columns[::-1])
        return order, (np.diff(columns[:, order]) != 0).any(axis=0)
    # One sort of numbers that carry their row's place is many times faster.
    keys = np.sort(np.ravel_multi_index(tuple(columns), spans) << bits | np.arange(len(cells)))
    return keys & ((1 << bits) - 1), np.diff(keys >> bits) != 0


def distinct_sorted(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct one, in sorted order, and each row's place among those."""
    if not cells.size:
        return np.arange(min(len(cells), 1)), np.zeros(len(cells), np.int64)
    order, differs = _sorted_order(cells)
    is_new, inverse = np.append(True, differs), np.empty_like(order)
    inverse[order] = is_new.cumsum() - 1
    return order[is_new], inverse


def distinct_as_seen(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`distinct_sorted`, in the order in which the rows first occur."""
    firsts, inverse = distinct_sorted(cells)
    is_first = np.zeros(len(cells), bool)
    is_first[firsts] = True
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[firsts][inverse]
