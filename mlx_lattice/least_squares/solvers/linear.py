"""What every linear solver takes and gives.

Each solves ``(JᵀJ + λ D) δ = -Jᵀ r``, where ``D`` is the diagonal of ``JᵀJ`` kept within bounds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlx_lattice.least_squares.arrays import Working, library_of
from mlx_lattice.least_squares.bsr import Pattern
from mlx_lattice.least_squares.pickling import Pickled


@dataclass(frozen=True)
class Structure:
    """The sparsity of a Jacobian.

    Attributes:
        patterns: By group of factors, then by parameter.
        heights: The residual width of each group.
        widths: The step width of each parameter.
    """

    patterns: list[list[Pattern]]
    heights: list[int]
    widths: list[int]

    @property
    def counts(self) -> list[int]:
        """The number of blocks of each parameter."""
        return [pattern.grid[1] for pattern in self.patterns[0]]

    @property
    def sizes(self) -> list[int]:
        """The number of unknowns of each parameter."""
        return [count * width for count, width in zip(self.counts, self.widths, strict=True)]

    def equals(self, other: "Structure") -> bool:
        return (self.heights, self.widths) == (other.heights, other.widths) and all(
            mine.equals(theirs)
            for groups in zip(self.patterns, other.patterns, strict=True)
            for mine, theirs in zip(*groups, strict=True)
        )

    def largest_independent(self) -> int | None:
        """The largest parameter of which no factor touches two blocks, such as the points."""
        independent = [
            parameter
            for parameter in range(len(self.widths))
            if all(np.diff(group[parameter].rows).all() for group in self.patterns)
        ]
        return max(independent, key=self.sizes.__getitem__, default=None)

    def worth_eliminating(self) -> int | None:
        """`largest_independent`, if it holds most of the unknowns but not all."""
        parameter = self.largest_independent()
        if parameter is None or not sum(self.sizes) / 2 <= self.sizes[parameter] < sum(self.sizes):
            return None
        return parameter


class Linearization(NamedTuple):
    """Weighted residuals by group, and Jacobian blocks by group and then by parameter."""

    residuals: list[Working]
    blocks: list[list[Working]]
    diagonal_bounds: tuple[float, float]


class Step(NamedTuple):
    """A flat step for each parameter, and the decrease in cost that the linear model predicts.

    It is ``unfinished`` if an iterative solver ran out of iterations.
    """

    changes: list[Working]
    predicted: float
    unfinished: bool = False


DampedSolve = Callable[[float], Step | None]
"""The step for a damping λ; None if the matrix is numerically singular."""


class Plan(ABC):
    """What a solver works out once for a `Structure`."""

    name: str

    @abstractmethod
    def prepare(self, linearization: Linearization) -> DampedSolve:
        """Do the work that does not depend on the damping."""


class LinearSolver(Pickled, ABC):
    """A way to solve the damped normal equations: `Cholesky`, `SchurComplement` or `PCG`."""

    @abstractmethod
    def _plan(self, structure: Structure) -> Plan: ...


def invert_blocks(blocks: Working) -> Working:
    """Invert small positive definite matrices, (N, w, w).

    Gauss–Jordan elimination across the batch: MLX has no inverse on a GPU, and NumPy's spends its
    time between blocks.
    """
    xp, width = library_of(blocks), blocks.shape[1]
    eye = xp.eye(width, dtype=blocks.dtype)[:, :, None]
    table = xp.concatenate([blocks.transpose(1, 2, 0), xp.broadcast_to(eye, blocks.T.shape)], 1)
    for k in range(width):
        pivot_row = table[k] / table[k, k]
        table = table - table[:, k, None] * pivot_row
        table[k] = pivot_row
    return table[:, width:].transpose(2, 0, 1)
