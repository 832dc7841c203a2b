"""Block products ``AᵀB`` and ``Aᵀv`` on the host, with the index work done once for a pattern."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.least_squares.bsr import Pattern

# Pairs of blocks gathered at a time, so that they stay in cache.
_PAIRS_PER_BATCH = 1024
_LENGTHS_PER_OCTAVE = 4


class _Batch(NamedTuple):
    """Result blocks that each sum equally many products, so one ``matmul`` gives them all."""

    length: int
    slots: np.ndarray | slice
    left: np.ndarray
    right: np.ndarray | slice
    padding: np.ndarray


class Gram:
    """The sum of ``AᵀB`` over terms ``(A, B)`` whose two matrices share their block rows.

    Args:
        terms: The patterns of each term.
        symmetric: Keep only the upper triangle of blocks, with every diagonal one.

    Attributes:
        pattern: The blocks of the sum.
    """

    def __init__(self, terms: Sequence[tuple[Pattern, Pattern]], *, symmetric: bool) -> None:
        grid = terms[0][0].grid[1], terms[0][1].grid[1]
        sorted_pairs = [_pairs(left, right, symmetric) for left, right in terms]
        diagonal = np.arange(grid[0] if symmetric else 0) * (grid[1] + 1)
        keys = np.sort(np.concatenate([diagonal, *(pairs.keys for pairs in sorted_pairs)]))
        keys = keys[_starts_of_runs(keys)]
        self.pattern = Pattern(keys // grid[1], keys % grid[1], grid)
        self.diagonal = np.searchsorted(keys, diagonal)
        self._batches = [
            list(_batches(pairs, np.searchsorted(keys, pairs.keys))) for pairs in sorted_pairs
        ]

    def add(self, total: np.ndarray, term: int, left: np.ndarray, right: np.ndarray) -> None:
        """Add one term, given its blocks, to the blocks ``total``."""
        for batch in self._batches[term]:
            a, b = _gather(left, batch.left), _gather(right, batch.right)
            a[batch.padding] = 0
            a, b = (x.reshape(-1, batch.length * x.shape[1], x.shape[2]) for x in (a, b))
            sums = a.transpose(0, 2, 1) @ b
            sums += _gather(total, batch.slots)
            total[batch.slots] = sums


def _gather(blocks: np.ndarray, chosen: np.ndarray | slice) -> np.ndarray:
    return blocks[chosen] if isinstance(chosen, slice) else blocks.take(chosen, axis=0)


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    """Consecutive indices as a slice, which needs no copy."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


class Transpose:
    """Products ``Aᵀ v`` for matrices with one pattern, without transposing their blocks."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._columns: Any = None

    def times(self, values: np.ndarray, vector: np.ndarray) -> np.ndarray:
        count, height, width = values.shape
        # As stored, the rows of the blocks are the columns of a CSC matrix.
        if self._columns is None:
            sparse = require("scipy.sparse", extra="solve")
            places = np.repeat(self._pattern.cols * width, height)[:, None] + np.arange(width)
            arrays = values.ravel(), places.ravel(), np.arange(count * height + 1) * width
            self._columns = sparse.csc_matrix(
                arrays, (self._pattern.grid[1] * width, count * height)
            )
        self._columns.data = values.ravel()
        return self._columns @ vector.reshape(-1, height).take(self._pattern.rows, axis=0).ravel()


class _Pairs(NamedTuple):
    """Pairs of blocks in one row, sorted into one run for each place in the result."""

    left: np.ndarray
    right: np.ndarray
    keys: np.ndarray
    starts: np.ndarray


def _starts_of_runs(keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(keys, prepend=-1))


def _pairs(a: Pattern, b: Pattern, upper: bool) -> _Pairs:
    blocks = np.arange(len(a.rows))
    first = blocks if upper else b.offsets[a.rows]
    counts = b.offsets[a.rows + 1] - first
    left = np.repeat(blocks, counts)
    right = np.arange(len(left)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    keys = a.cols[left] * b.grid[1] + b.cols[right]
    # NumPy sorts 16-bit keys by radix, and the keys of a few cameras fit.
    order = np.argsort(keys.astype(np.min_scalar_type(a.grid[1] * b.grid[1])), kind="stable")
    keys = keys[order]
    starts = _starts_of_runs(keys)
    return _Pairs(left[order], right[order], keys[starts], starts)


def _batches(pairs: _Pairs, slots: np.ndarray) -> Iterator[_Batch]:
    counts = np.diff(pairs.starts, append=len(pairs.left))
    classes = np.ceil(np.log2(counts) * _LENGTHS_PER_OCTAVE).astype(np.int64)
    for size_class in np.flatnonzero(np.bincount(classes)):
        runs = np.flatnonzero(classes == size_class)
        steps = np.arange(counts[runs].max())
        stride = max(1, _PAIRS_PER_BATCH // len(steps))
        for begin in range(0, len(runs), stride):
            chosen = runs[begin : begin + stride]
            padding = steps >= counts[chosen, None]
            places = (pairs.starts[chosen, None] + np.where(padding, 0, steps)).ravel()
            # The left blocks are always copied, since their padding is overwritten.
            left, right = pairs.left[places], _as_slice(pairs.right[places])
            yield _Batch(len(steps), _as_slice(slots[chosen]), left, right, np.flatnonzero(padding))
