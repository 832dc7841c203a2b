"""Robust losses, which limit the pull of outliers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_lattice.least_squares.arrays import to_host
from mlx_lattice.least_squares.pickling import Pickled


@dataclass(frozen=True)
class Loss(Pickled, ABC):
    """A function ``ρ`` of a factor's ``s = rᵀ Ω r``. The cost becomes ``½ Σ ρ(s)``."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not (self.delta > 0 and 0 < self.delta * self.delta < math.inf):
            raise ValueError(f"delta is {self.delta}; pass a positive, finite number.")

    @abstractmethod
    def __call__(self, squares: Any) -> np.ndarray:
        """``ρ(s)`` for an array with one ``s`` for each factor."""

    @abstractmethod
    def slope(self, squares: Any) -> np.ndarray:
        """``ρ'(s)``, the factor's weight in the next step."""


class Huber(Loss):
    """Huber's loss, which grows only linearly with an outlier's residual.

    Of a factor's ``s = rᵀ Ω r`` it makes ``ρ(s) = s`` up to ``δ²``, and ``2δ√s − δ²`` beyond.

    Args:
        delta: ``δ``, the norm of a weighted residual at which the loss sets in.
    """

    def __call__(self, squares: Any) -> np.ndarray:
        norms = np.sqrt(to_host(squares))
        clipped = np.minimum(norms, self.delta)
        return clipped * (2 * norms - clipped)

    def slope(self, squares: Any) -> np.ndarray:
        return self.delta / np.maximum(np.sqrt(to_host(squares)), self.delta)


class Cauchy(Loss):
    """Cauchy's loss, under which a distant outlier has almost no pull.

    Of a factor's ``s = rᵀ Ω r`` it makes ``ρ(s) = δ² log(1 + s / δ²)``.

    Args:
        delta: ``δ``, the norm of a weighted residual at which the loss sets in.
    """

    def __call__(self, squares: Any) -> np.ndarray:
        return self.delta**2 * np.log1p(to_host(squares) / self.delta**2)

    def slope(self, squares: Any) -> np.ndarray:
        return 1 / (1 + to_host(squares) / self.delta**2)
