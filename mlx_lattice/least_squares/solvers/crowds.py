"""Keeping the points that very many cameras see out of the Schur complement.

Eliminating a point couples every pair of its cameras, so one that ``k`` cameras see costs ``k²``
blocks. Kept beside the cameras, it costs ``k``.
"""

from collections.abc import Callable

import numpy as np

from mlx_lattice.least_squares.arrays import to_host
from mlx_lattice.least_squares.bsr import Pattern
from mlx_lattice.least_squares.solvers.linear import (
    DampedSolve,
    Linearization,
    Plan,
    Step,
    Structure,
)

_CROWD = 100
# So few that the reduced system hardly grows.
_CAMERAS_PER_KEPT_POINT = 8


def crowded_blocks(structure: Structure, parameter: int) -> np.ndarray:
    """A mask of the blocks of ``parameter`` that are better kept than eliminated."""
    count, others = structure.counts[parameter], sum(structure.counts) - structure.counts[parameter]
    uses = sum(np.bincount(x[parameter].cols, minlength=count) for x in structure.patterns)
    busiest = np.argsort(-np.asarray(uses), kind="stable")[: others // _CAMERAS_PER_KEPT_POINT]
    crowded = np.zeros(count, bool)
    crowded[busiest] = np.minimum(np.asarray(uses)[busiest], others) > _CROWD
    return crowded


class SplitPlan(Plan):
    """Solves with the crowded blocks of one parameter moved into a further, last parameter."""

    def __init__(
        self,
        structure: Structure,
        parameter: int,
        crowded: np.ndarray,
        plan_for: Callable[[Structure], Plan],
    ) -> None:
        self._parameter, self._crowded = parameter, crowded
        self._moved = [crowded[group[parameter].cols] for group in structure.patterns]
        patterns = []
        for group in structure.patterns:
            ordinary, kept = (_columns(group[parameter], mask) for mask in (~crowded, crowded))
            patterns.append([*group[:parameter], ordinary, *group[parameter + 1 :], kept])
        self._width = structure.widths[parameter]
        widths = [*structure.widths, self._width]
        self._plan = plan_for(Structure(patterns, structure.heights, widths))
        self.name = self._plan.name

    def prepare(self, linearization: Linearization) -> DampedSolve:
        p, blocks = self._parameter, []
        for group, moved in zip(linearization.blocks, self._moved, strict=True):
            whole = to_host(group[p])
            blocks.append([*group[:p], whole[~moved], *group[p + 1 :], whole[moved]])
        solve_split = self._plan.prepare(linearization._replace(blocks=blocks))

        def solve(damping: float) -> Step | None:
            step = solve_split(damping)
            if step is None:
                return None
            *changes, kept = step.changes
            merged = np.empty((len(self._crowded), self._width))
            merged[~self._crowded] = changes[p].reshape(-1, self._width)
            merged[self._crowded] = kept.reshape(-1, self._width)
            return step._replace(changes=[*changes[:p], merged.ravel(), *changes[p + 1 :]])

        return solve


def _columns(pattern: Pattern, mask: np.ndarray) -> Pattern:
    inside, numbers = mask[pattern.cols], np.cumsum(mask) - 1
    grid = pattern.grid[0], int(mask.sum())
    return Pattern(pattern.rows[inside], numbers[pattern.cols[inside]], grid)
