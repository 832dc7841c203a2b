"""Factorising a symmetric matrix of blocks whose pattern stays the same."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.least_squares.bsr import Pattern

# With this share of its entries present, a matrix fills in anyway, and LAPACK is much faster.
DENSE_SHARE = 0.1
# OpenBLAS's threads spin while they wait for each other: on a busy machine, a small factorisation
# takes hundreds of times as long with them as without.
_THREADED_SIZE = 3000


class Tile(NamedTuple):
    """A block matrix on or above the diagonal of the whole, and the scalar place of its corner."""

    pattern: Pattern
    blocksize: tuple[int, int]
    corner: tuple[int, int]


class Factorization:
    """Solves positive definite systems with one pattern, whose ordering is found once."""

    def __init__(self, tiles: Sequence[Tile], size: int) -> None:
        sparse = require("scipy.sparse", extra="solve")
        rows, cols = (np.concatenate([_places(tile, axis) for tile in tiles]) for axis in (0, 1))
        upper = np.flatnonzero(rows <= cols)
        self._matrix = sparse.csc_matrix((upper, (rows[upper], cols[upper])), shape=(size, size))
        self._sources = self._matrix.data
        self._diagonal = self._matrix.indptr[1:] - 1
        self._dense = 2 * len(upper) >= DENSE_SHARE * size * size
        self._factor: Any = None

    def solve(
        self, tiles: Sequence[np.ndarray], damping: np.ndarray, right_side: np.ndarray
    ) -> np.ndarray | None:
        """Solve with these blocks plus a diagonal; None if the matrix is singular."""
        entries = np.concatenate([blocks.ravel() for blocks in tiles])
        self._matrix.data = entries.take(self._sources)
        self._matrix.data[self._diagonal] += damping
        return self._solve_dense(right_side) if self._dense else self._solve_sparse(right_side)

    def _solve_dense(self, right_side: np.ndarray) -> np.ndarray | None:
        linalg = require("scipy.linalg", extra="solve")
        dense = self._matrix.toarray()
        try:
            with _thread_pools().limit(limits=1 if len(dense) < _THREADED_SIZE else None):
                factor = linalg.cho_factor(dense, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            return None
        return linalg.cho_solve(factor, right_side, check_finite=False)

    def _solve_sparse(self, right_side: np.ndarray) -> np.ndarray | None:
        qdldl = require("qdldl", extra="solve")
        try:
            if self._factor is None:
                self._factor = qdldl.Solver(self._matrix, upper=True)
            else:
                self._factor.update(self._matrix, upper=True)
        except RuntimeError:
            self._factor = None
            return None
        return self._factor.solve(right_side)


@functools.cache
def _thread_pools() -> Any:
    return require("threadpoolctl", extra="solve").ThreadpoolController().select(user_api="blas")


def _places(tile: Tile, axis: int) -> np.ndarray:
    """The scalar row (axis 0) or column (axis 1) of every entry of every block."""
    blocks = (tile.pattern.rows, tile.pattern.cols)[axis]
    starts = (blocks * tile.blocksize[axis] + tile.corner[axis]).astype(np.int32)
    return (starts[:, None] + np.indices(tile.blocksize, np.int32)[axis].ravel()).ravel()
