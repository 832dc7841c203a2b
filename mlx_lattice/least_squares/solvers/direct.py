"""Direct linear solvers. They run on the host in float64, whatever the dtype of the problem."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from mlx_lattice.least_squares.arrays import to_host
from mlx_lattice.least_squares.bsr import Pattern
from mlx_lattice.least_squares.solvers.crowds import SplitPlan, crowded_blocks
from mlx_lattice.least_squares.solvers.factorization import Factorization, Tile
from mlx_lattice.least_squares.solvers.gram import Gram, Transpose
from mlx_lattice.least_squares.solvers.linear import (
    DampedSolve,
    Linearization,
    LinearSolver,
    Plan,
    Step,
    Structure,
    invert_blocks,
)

_Pair = tuple[int, int]


class Cholesky(LinearSolver):
    """Sparse factorisation of the whole normal equations, by QDLDL. Best for pose graphs."""

    def _plan(self, structure: Structure) -> Plan:
        return _DirectPlan(structure, eliminated=None)


class SchurComplement(LinearSolver):
    """Eliminate the points and factorise what remains. Best for bundle adjustment.

    "The points" are the largest parameter of which no factor touches two blocks. The few that
    very many cameras see are kept, since they would couple all of those.
    """

    def _plan(self, structure: Structure) -> Plan:
        eliminated = structure.largest_independent()
        if eliminated is None or len(structure.widths) < 2:
            raise ValueError(
                "The Schur complement needs two parameters or more, and one, such as the points of "
                "a bundle adjustment, of which no factor touches two blocks. Use the 'cholesky' "
                "solver."
            )
        plan_for = partial(_DirectPlan, eliminated=eliminated)
        crowded = crowded_blocks(structure, eliminated)
        if crowded.any():
            return SplitPlan(structure, eliminated, crowded, plan_for)
        return plan_for(structure)


class _DirectPlan(Plan):
    """With ``e`` eliminated, solves ``(U - Wᵀ V⁻¹ W) δ = Wᵀ V⁻¹ gₑ - g`` for the others.

    ``U``, ``V`` and ``W`` are the parts of the normal equations among the kept parameters, within
    ``e``, and between the two.
    """

    def __init__(self, structure: Structure, eliminated: int | None) -> None:
        self.name = "cholesky" if eliminated is None else "schur"
        self._structure = structure
        self._eliminated = eliminated
        self._kept = [p for p in range(len(structure.widths)) if p != eliminated]
        self._reduced = list(combinations_with_replacement(self._kept, 2))
        self._grams: dict[_Pair, Gram] = {}
        if eliminated is not None:
            for other in (eliminated, *self._kept):
                self._add_gram((eliminated, other), [])
        for a, b in self._reduced:
            fill = [] if eliminated is None else [(self._coupling(a), self._coupling(b))]
            self._add_gram((a, b), fill)

        self._transposes = [[Transpose(each) for each in group] for group in structure.patterns]
        if eliminated is not None:
            self._coupling_transposes = {p: Transpose(self._coupling(p)) for p in self._kept}

        self._bounds = np.cumsum([0, *(structure.sizes[p] for p in self._kept)])
        corner = dict(zip(self._kept, self._bounds.tolist(), strict=False))
        tiles = [
            Tile(self._grams[a, b].pattern, self._blocksize((a, b)), (corner[a], corner[b]))
            for a, b in self._reduced
        ]
        self._factorization = Factorization(tiles, int(self._bounds[-1]))

    def _add_gram(self, pair: _Pair, fill: list[tuple[Pattern, Pattern]]) -> None:
        terms = [(group[pair[0]], group[pair[1]]) for group in self._structure.patterns]
        self._grams[pair] = Gram(terms + fill, symmetric=pair[0] == pair[1])

    def _coupling(self, parameter: int) -> Pattern:
        assert self._eliminated is not None
        return self._grams[self._eliminated, parameter].pattern

    def _blocksize(self, pair: _Pair) -> _Pair:
        return self._structure.widths[pair[0]], self._structure.widths[pair[1]]

    # An overflow gives a step that is not finite, which is rejected like any other bad one.
    @np.errstate(all="ignore")
    def prepare(self, linearization: Linearization) -> DampedSolve:
        blocks = [[to_host(each) for each in group] for group in linearization.blocks]
        hessian = {}
        for pair, gram in self._grams.items():
            hessian[pair] = np.zeros((len(gram.pattern.rows), *self._blocksize(pair)))
            for term, group in enumerate(blocks):
                gram.add(hessian[pair], term, group[pair[0]], group[pair[1]])
        gradients = [np.zeros(size) for size in self._structure.sizes]
        groups = zip(self._transposes, blocks, linearization.residuals, strict=True)
        for transposes, group, residual in groups:
            for gradient, transpose, values in zip(gradients, transposes, group, strict=True):
                gradient += transpose.times(values, to_host(residual))
        diagonals = [
            np.diagonal(hessian[p, p], axis1=1, axis2=2)[self._grams[p, p].diagonal]
            .clip(*linearization.diagonal_bounds)
            .ravel()
            for p in range(len(gradients))
        ]

        @np.errstate(all="ignore")
        def solve(damping: float) -> Step | None:
            dampings = [damping * diagonal for diagonal in diagonals]
            changes = self._solve(hessian, gradients, dampings)
            if changes is None:
                return None
            terms = zip(changes, dampings, gradients, strict=True)
            predicted = 0.5 * sum(float((x * (d * x - g)).sum()) for x, d, g in terms)
            return Step(changes, predicted)

        return solve

    def _solve(
        self,
        hessian: dict[_Pair, np.ndarray],
        gradients: list[np.ndarray],
        dampings: list[np.ndarray],
    ) -> list[np.ndarray] | None:
        e = self._eliminated
        if e is None:
            return self._solve_kept(hessian, dampings, [-gradient for gradient in gradients])

        width = self._structure.widths[e]
        inverse = invert_blocks(hessian[e, e] + dampings[e].reshape(-1, width, 1) * np.eye(width))
        negated = np.ascontiguousarray(-inverse)
        # How the step of e follows from that of each kept parameter: -V⁻¹ W.
        response = {
            p: negated.take(self._coupling(p).rows, axis=0) @ hessian[e, p] for p in self._kept
        }
        reduced = {pair: hessian[pair].copy() for pair in self._reduced}
        for (a, b), total in reduced.items():
            self._grams[a, b].add(total, -1, hessian[e, a], response[b])
        right_sides = [
            -gradients[p] - self._coupling_transposes[p].times(response[p], gradients[e])
            for p in self._kept
        ]
        changes = self._solve_kept(reduced, dampings, right_sides)
        if changes is None:
            return None
        change = np.einsum("nij,nj->ni", negated, gradients[e].reshape(-1, width)).ravel()
        for p, kept_change in zip(self._kept, changes, strict=True):
            change += self._coupling(p).to_scipy(response[p]) @ kept_change
        return [*changes[:e], change, *changes[e:]]

    def _solve_kept(
        self,
        hessian: dict[_Pair, np.ndarray],
        dampings: list[np.ndarray],
        right_sides: Sequence[np.ndarray],
    ) -> list[np.ndarray] | None:
        solution = self._factorization.solve(
            [hessian[pair] for pair in self._reduced],
            np.concatenate([dampings[p] for p in self._kept]),
            np.concatenate(right_sides),
        )
        return None if solution is None else np.split(solution, self._bounds[1:-1])
