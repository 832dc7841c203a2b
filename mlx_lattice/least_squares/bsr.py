"""Block sparse row matrices."""

import math
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice._util.extras import require
from mlx_lattice.backend.mlx_internals import CallableArray
from mlx_lattice.least_squares.arrays import (
    Working,
    alias,
    contiguous,
    dtype_of,
    int32,
    take,
    to_floats,
    to_mlx,
    widest,
    working,
)
from mlx_lattice.least_squares.pickling import Pickled


class Pattern(Pickled):
    """Where the blocks of a matrix lie, sorted by row and then by column, each place once."""

    def __init__(self, rows: np.ndarray, cols: np.ndarray, grid: tuple[int, int]) -> None:
        self.rows, self.cols, self.grid = rows, cols, grid

    @cached_property
    def offsets(self) -> np.ndarray:
        """The first block of each row, and the number of blocks."""
        return offsets_of(self.rows, self.grid[0])

    @cached_property
    def by_row(self) -> backend.Segments:
        return grouping(self.rows, self.grid[0])

    @cached_property
    def by_column(self) -> backend.Segments:
        return grouping(self.cols, self.grid[1])

    def equals(self, other: "Pattern") -> bool:
        places = (self.rows, other.rows), (self.cols, other.cols)
        return self.grid == other.grid and all(np.array_equal(*pair) for pair in places)

    def to_scipy(self, values: np.ndarray) -> Any:
        sparse = require("scipy.sparse", extra="solve")
        shape = self.grid[0] * values.shape[1], self.grid[1] * values.shape[2]
        return sparse.bsr_array((values, self.cols, self.offsets), shape=shape)


def offsets_of(keys: np.ndarray, count: int) -> np.ndarray:
    """Where each key from 0 to ``count`` would start if the keys were sorted."""
    return np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])


def grouping(keys: np.ndarray, count: int) -> backend.Segments:
    """Segments that send row ``i`` to ``keys[i]``."""
    order = np.argsort(keys, kind="stable")
    return backend.Segments(int32(offsets_of(keys, count)), int32(order), None, len(keys))


def sum_blocks(blocks: Working, segments: backend.Segments) -> Working:
    """Add the blocks of each segment, in the same order on every run."""
    count, height, width = blocks.shape
    if isinstance(blocks, np.ndarray):
        offsets, totals = np.asarray(segments.offsets), np.zeros((segments.n_out, height, width))
        filled = np.flatnonzero(np.diff(offsets))
        totals[filled] = np.add.reduceat(
            take(blocks, np.asarray(segments.sources)), offsets[filled]
        )
        return totals
    sums = backend.segment_reduce(blocks.reshape(count, height * width), segments)
    return sums.reshape(segments.n_out, height, width)


class BSR(Pickled):
    """A block sparse row matrix, as `jacobian` returns it.

    Block row ``i`` holds the blocks ``crow_indices[i]:crow_indices[i + 1]``, in ascending columns
    with no column twice. The three arrays may also be called, as in PyTorch: ``J.values()``.
    """

    def __init__(self, pattern: Pattern, values: Working) -> None:
        self._pattern = pattern
        self._values = values

    @property
    def crow_indices(self) -> mx.array:
        """int32, one more than there are block rows."""
        return alias(int32(self._pattern.offsets), CallableArray)

    @property
    def col_indices(self) -> mx.array:
        """int32, the block column of each block."""
        return alias(int32(self._pattern.cols), CallableArray)

    @property
    def values(self) -> mx.array:
        """The blocks, of shape ``(blocks, *blocksize)``."""
        return alias(to_mlx(self._values), CallableArray)

    @property
    def blocksize(self) -> tuple[int, int]:
        """The rows and columns of one block."""
        return self._values.shape[1], self._values.shape[2]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the whole matrix."""
        (rows, cols), (height, width) = self._pattern.grid, self.blocksize
        return rows * height, cols * width

    @property
    def dtype(self) -> mx.Dtype:
        """The dtype of the blocks."""
        return dtype_of(self._values)

    @property
    def T(self) -> "BSR":
        """The transposed matrix."""
        pattern = self._pattern
        values = self._values.transpose(0, 2, 1)
        return from_blocks(pattern.cols, pattern.rows, values, pattern.grid[::-1])

    def matvec(self, vector: Any) -> mx.array:
        """Compute ``J @ vector``.

        Args:
            vector: Shape ``(J.shape[1],)``, or ``(J.shape[1], k)`` for ``k`` vectors.
        """
        return self._product(vector, transpose=False)

    def rmatvec(self, vector: Any) -> mx.array:
        """Compute ``J.T @ vector`` without forming the transpose.

        Args:
            vector: Shape ``(J.shape[0],)``, or ``(J.shape[0], k)`` for ``k`` vectors.
        """
        return self._product(vector, transpose=True)

    def __matmul__(self, vector: Any) -> mx.array:
        return self.matvec(vector)

    def to_dense(self) -> mx.array:
        """The whole matrix with its zeros, for small problems."""
        values = np.asarray(self._values)
        (rows, cols), (height, width) = self._pattern.grid, self.blocksize
        dense = np.zeros((rows, height, cols, width), values.dtype)
        dense[self._pattern.rows, :, self._pattern.cols] = values
        return mx.array(dense.reshape(self.shape), self.dtype)

    def to_scipy(self) -> Any:
        """A copy as a ``scipy.sparse.bsr_array``. Needs the ``solve`` extra."""
        return self._pattern.to_scipy(np.asarray(self._values)).copy()

    def __repr__(self) -> str:
        return f"BSR(shape={self.shape}, blocksize={self.blocksize}, blocks={len(self._values)})"

    @np.errstate(all="ignore")
    def _product(self, vector: Any, *, transpose: bool) -> mx.array:
        dtype = widest(self.dtype, to_floats(vector).dtype)
        x, length = working(to_mlx(vector), dtype), self.shape[0 if transpose else 1]
        if x.ndim not in (1, 2) or len(x) != length:
            raise ValueError(
                f"vector has shape {x.shape}; pass ({length},), or ({length}, k) for k vectors."
            )
        pattern, values = self._pattern, working(self._values, dtype)
        if transpose:
            values, reads, segments = values.transpose(0, 2, 1), pattern.rows, pattern.by_column
        else:
            reads, segments = pattern.cols, pattern.by_row
        (_, height, width), vectors = values.shape, math.prod(x.shape[1:])
        picked = take(x.reshape(length // width, width, vectors), reads)
        sums = sum_blocks(values @ picked, segments)
        return to_mlx(sums.reshape(segments.n_out * height, *x.shape[1:]))


def from_blocks(rows: np.ndarray, cols: np.ndarray, values: Working, grid: tuple[int, int]) -> BSR:
    """A matrix from blocks in any order; those in one place are added."""
    keys = rows * grid[1] + cols
    if (keys[1:] <= keys[:-1]).any():
        places, first, slots = np.unique(keys, return_index=True, return_inverse=True)
        rows, cols, values = rows[first], cols[first], contiguous(values)
        if len(places) == len(keys):
            values = take(values, first)
        else:
            values = sum_blocks(values, grouping(slots, len(places)))
    return BSR(Pattern(rows, cols, grid), contiguous(values))
