"""Information matrices, and the square roots that turn them into weights on a residual."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import Working, dtype_of, to_host, working
from mlx_lattice.least_squares.errors import FactorError

# Files print these matrices to about six digits.
_ROUNDING = 1e-5


class Whitener:
    """Keeps the square root of the latest information matrices, which seldom change."""

    def __init__(self, residual: int | None) -> None:
        self._residual, self._weight = residual, np.zeros(0)
        self._root: Working | None = None

    def root(self, weight: Any, rows: int, width: int, dtype: mx.Dtype) -> Working:
        """``L`` with ``L Lᵀ = Ω``, as (width, width, 1 or rows)."""
        matrices = _matrices(to_host(weight), rows, width)
        known = self._root is not None and dtype_of(self._root) == dtype
        if not (known and np.array_equal(matrices, self._weight)):
            roots = np.ascontiguousarray(_square_roots(matrices, self._residual).transpose(1, 2, 0))
            self._weight, self._root = matrices.copy(), working(roots, dtype)
        return self._root


def _matrices(weight: np.ndarray, rows: int, width: int) -> np.ndarray:
    if weight.shape in ((), (rows,), (rows, 1, 1)):
        return weight.reshape(-1, 1, 1) * np.eye(width)
    if weight.shape in ((width, width), (1, width, width), (rows, width, width)):
        return weight.reshape(-1, width, width)
    raise ValueError(
        f"weight has shape {weight.shape}. Pass information matrices of shape ({width}, {width}) "
        f"or ({rows}, {width}, {width}), or one number for all factors or for each."
    )


@np.errstate(all="ignore")
def _square_roots(matrices: np.ndarray, residual: int | None) -> np.ndarray:
    def require(holds: np.ndarray, fault: str) -> None:
        if not holds.all():
            factors, advice = np.flatnonzero(~holds), "It must be the inverse of a covariance."
            raise FactorError(f"The information matrix {fault}", factors, advice, residual)

    sizes = np.abs(matrices).max(axis=(1, 2), initial=0)
    require(np.isfinite(sizes), "is not finite")
    skew = np.abs(matrices - matrices.transpose(0, 2, 1)).max(axis=(1, 2), initial=0)
    require(skew <= _ROUNDING * sizes, "is not symmetric")
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        # A singular matrix is legitimate: the factor says nothing about some direction.
        values, vectors = np.linalg.eigh(matrices)
        least_diagonal = np.diagonal(matrices, axis1=1, axis2=2).min(axis=1)
        positive = (values[:, 0] >= -_ROUNDING * sizes) & (least_diagonal >= -1e-14 * sizes)
        require(positive, "is not positive semi-definite")
        return vectors * np.sqrt(values.clip(min=0))[:, None, :]
