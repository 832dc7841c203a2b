"""The default linear solver: the one that should finish first, judged by the sparsity alone.

A direct step is exact, and cheap unless its factor fills in. Conjugate gradients never fill in, but
need hundreds or thousands of iterations on a trajectory, which is where factors stay sparse. The
costs below are rough nanoseconds on one core, of which only the ratios matter.
"""

import heapq
import math
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.least_squares.solvers.cg import PCG
from mlx_lattice.least_squares.solvers.crowds import crowded_blocks
from mlx_lattice.least_squares.solvers.direct import Cholesky, SchurComplement
from mlx_lattice.least_squares.solvers.factorization import DENSE_SHARE
from mlx_lattice.least_squares.solvers.linear import (
    DampedSolve,
    Linearization,
    LinearSolver,
    Plan,
    Step,
    Structure,
)

_ITERATION, _ITERATION_PER_ENTRY = 1e5, 3.0
_PER_BLOCK_PRODUCT, _PER_REDUCED_ENTRY = 1.0, 60.0
_PER_SPARSE_PRODUCT, _PER_DENSE_PRODUCT = 2.0, 0.05
# The iterations that one direct step is worth, with and without points to eliminate.
_WORTH_WITH_POINTS, _WORTH = 100, 500


def can_factorize() -> bool:
    """Whether the ``solve`` extra is installed."""
    return all(map(find_spec, ("scipy", "qdldl", "threadpoolctl")))


class Fastest(LinearSolver):
    """A direct solver, unless one of its steps would cost more than conjugate gradients do."""

    def _plan(self, structure: Structure) -> Plan:
        iterations = _WORTH if structure.worth_eliminating() is None else _WORTH_WITH_POINTS
        return _direct_plan(structure, iterations) or _IterativeAtFirst(structure)


class _IterativeAtFirst(Plan):
    """Conjugate gradients, until their unfinished solves have cost more than a direct step."""

    def __init__(self, structure: Structure) -> None:
        self._structure, self._plan = structure, PCG()._plan(structure)
        self.name, self._wasted, self._weighed = self._plan.name, 0, 0

    def prepare(self, linearization: Linearization) -> DampedSolve:
        if self._wasted >= 2 * self._weighed and self._wasted:
            self._plan = _direct_plan(self._structure, 2 * self._wasted) or self._plan
            self.name, self._weighed = self._plan.name, self._wasted
        solve = self._plan.prepare(linearization)

        def watched(damping: float) -> Step | None:
            step = solve(damping)
            self._wasted += PCG.maxiter if step is not None and step.unfinished else 0
            return step

        return watched


def _direct_plan(structure: Structure, iterations: int) -> Plan | None:
    """A direct solver's plan, if its step costs no more than that many iterations."""
    entries = sum(
        len(pattern.rows) * height * width
        for group, height in zip(structure.patterns, structure.heights, strict=True)
        for pattern, width in zip(group, structure.widths, strict=True)
    )
    eliminated = structure.worth_eliminating()
    budget = iterations * (_ITERATION + _ITERATION_PER_ENTRY * entries)
    if _direct_cost(structure, eliminated, budget) > budget:
        return None
    return (Cholesky() if eliminated is None else SchurComplement())._plan(structure)


def _direct_cost(structure: Structure, eliminated: int | None, budget: float) -> float:
    """The cost of one step. This stops counting, and allocating, once it is over the budget."""
    sparse = require("scipy.sparse", extra="solve")
    widths = np.repeat(structure.widths, structure.counts)
    uses = sparse.bmat(
        [
            [sparse.csr_array((np.ones(len(x.cols), bool), x.cols, x.offsets), x.grid) for x in row]
            for row in structure.patterns
        ],
        format="csr",
    )
    cost = _cost_of_pairs(uses, widths, np.mean(structure.heights))
    if cost > budget:
        return cost
    graph = (uses.T @ uses).tocsr()
    if eliminated is not None:
        gone = np.repeat(np.arange(len(structure.counts)) == eliminated, structure.counts)
        gone[gone] = ~crowded_blocks(structure, eliminated)
        coupling, widths = graph[gone][:, ~gone], widths[~gone]
        cost += _cost_of_pairs(coupling, widths, structure.widths[eliminated])
        if cost > budget:
            return cost
        graph = (graph[~gone][:, ~gone] + coupling.T @ coupling).tocsr()
    size, entries = float(widths.sum()), float(widths @ (graph @ widths))
    cost += _PER_REDUCED_ENTRY * entries / 2
    if entries >= DENSE_SHARE * size**2:
        return cost + _PER_DENSE_PRODUCT * size**3 / 6
    scale = _PER_SPARSE_PRODUCT * (size / len(widths)) ** 3 / 2
    return cost + scale * _squared_column_counts(graph, (budget - cost) / scale)


def _cost_of_pairs(rows: Any, widths: np.ndarray, height: Any) -> float:
    """Of multiplying every two blocks that share a row."""
    return _PER_BLOCK_PRODUCT * height * np.square(rows @ widths.astype(float)).sum() / 2


def _squared_column_counts(graph: Any, limit: float) -> float:
    """Their sum for the Cholesky factor, in a minimum-degree order; infinite if over the limit."""
    nodes, entries, total = graph.shape[0], graph.nnz, 0

    def is_over() -> bool:
        # At best, what remains fills in no further, and its columns are of equal length.
        return total + (entries / 2) ** 2 / max(nodes, 1) > limit

    if is_over():
        return math.inf
    # Each node counts as its own neighbour, like the diagonal of its column.
    ends = graph.indices.tolist()
    neighbours = [set(ends[a:b]) for a, b in pairwise(graph.indptr.tolist())]
    queue = [(len(each), node) for node, each in enumerate(neighbours)]
    heapq.heapify(queue)
    while queue and not is_over():
        count, node = heapq.heappop(queue)
        clique = neighbours[node]
        if len(clique) != count:
            continue
        # Those with the very same neighbours go together.
        twins = {other for other in clique if neighbours[other] == clique}
        rest = clique - twins
        for other in twins:
            total, nodes, entries = total + count**2, nodes - 1, entries - len(clique)
            neighbours[other], count = set(), count - 1
        for other in rest:
            joined = neighbours[other]
            entries -= len(joined)
            joined -= twins
            joined |= rest
            entries += len(joined)
            heapq.heappush(queue, (len(joined), other))
    return math.inf if is_over() else total
