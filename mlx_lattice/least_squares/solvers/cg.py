"""Block-Jacobi conjugate gradients, on whichever device holds the problem."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.least_squares.arrays import Working, contiguous, dtype_of, int32, library_of, take
from mlx_lattice.least_squares.bsr import Pattern, offsets_of, sum_blocks
from mlx_lattice.least_squares.solvers.linear import (
    DampedSolve,
    Linearization,
    LinearSolver,
    Plan,
    Step,
    Structure,
    invert_blocks,
)

_Operator = Callable[[Working], Working]
# Each test of convergence waits for the device.
_ITERATIONS_PER_TEST = 8


@dataclass(frozen=True)
class PCG(LinearSolver):
    """Conjugate gradients with a block-Jacobi preconditioner, on the device of the problem.

    It needs only products with the Jacobian, so its memory is linear in the factors on any graph.
    In a bundle adjustment it iterates on the cameras alone, with the points eliminated. In float64
    it needs the ``solve`` extra.

    Args:
        tol: Stop when the preconditioned residual has shrunk by this factor.
        maxiter: Stop after this many iterations.
    """

    tol: float = 1e-2
    maxiter: int = 1000

    def __post_init__(self) -> None:
        if not 0 <= self.tol < 1 or self.maxiter < 1:
            raise ValueError(f"PCG needs 0 <= tol < 1 and maxiter >= 1, but got {self}.")

    def _plan(self, structure: Structure) -> Plan:
        return _IterativePlan(structure, self)


class _Product:
    """Products with the matrices that have one pattern, or with their transposes."""

    def __init__(self, pattern: Pattern, blocksize: tuple[int, int], *, transpose: bool) -> None:
        self._pattern, self._blocksize, self._transpose = pattern, blocksize, transpose

    @cached_property
    def _scalar_rows(self) -> tuple[np.ndarray, mx.array, mx.array]:
        """The order of the blocks' rows in scalar CSR form, its offsets and its columns."""
        rows, cols, count = self._pattern.rows, self._pattern.cols, self._pattern.grid[0]
        height, width = self._blocksize
        if self._transpose:
            rows, cols, count, height, width = cols, rows, self._pattern.grid[1], width, height
        keys = (rows[:, None] * height + np.arange(height)).ravel()
        order = np.argsort(keys, kind="stable")
        offsets = offsets_of(keys, count * height) * width
        sources = cols[order // height, None] * width + np.arange(width)
        return order, int32(offsets), int32(sources.ravel())

    def bind(self, values: Working) -> _Operator:
        """The product of these blocks with a column vector."""
        if isinstance(values, np.ndarray):
            matrix = self._pattern.to_scipy(values)
            return (matrix.T if self._transpose else matrix).__matmul__
        # With the entries as its float32 weights, one segment sum is the whole product.
        order, offsets, sources = self._scalar_rows
        oriented = values.transpose(0, 2, 1) if self._transpose else values
        weights = take(oriented.reshape(len(order), oriented.shape[2]), order).flatten()
        length = self._pattern.grid[0 if self._transpose else 1] * oriented.shape[2]
        segments = backend.Segments(offsets, sources, weights, length)
        return lambda x: backend.segment_reduce(x, segments)


class _IterativePlan(Plan):
    name = "cg"

    def __init__(self, structure: Structure, options: PCG) -> None:
        self.structure, self.options = structure, options
        self.eliminated = structure.worth_eliminating()
        self.kept = [p for p in range(len(structure.widths)) if p != self.eliminated]
        self.forward, self.backward = (
            [
                [
                    _Product(pattern, (height, width), transpose=transpose)
                    for pattern, width in zip(group, structure.widths, strict=True)
                ]
                for group, height in zip(structure.patterns, structure.heights, strict=True)
            ]
            for transpose in (False, True)
        )
        self.block_diagonal = [
            _Product(Pattern(np.arange(n), np.arange(n), (n, n)), (width, width), transpose=False)
            for n, width in zip(structure.counts, structure.widths, strict=True)
        ]

    def prepare(self, linearization: Linearization) -> DampedSolve:
        return _System(self, linearization).solve


def _total(terms: Iterable[Working]) -> Working:
    return reduce(operator.add, terms)


class _System:
    """The normal equations of one linearisation, never assembled."""

    # An overflow gives a step that is not finite, which is rejected like any other bad one.
    @np.errstate(all="ignore")
    def __init__(self, plan: _IterativePlan, linearization: Linearization) -> None:
        self._plan, xp = plan, library_of(linearization.residuals[0])
        blocks, parameters = linearization.blocks, range(len(plan.structure.widths))
        self._forward, self._backward = (
            [
                [product.bind(values) for product, values in zip(*group, strict=True)]
                for group in zip(products, blocks, strict=True)
            ]
            for products in (plan.forward, plan.backward)
        )
        residuals = [residual.reshape(residual.size, 1) for residual in linearization.residuals]
        self._gradients = [self._to_parameter(p, residuals) for p in parameters]
        self._blocks = [
            _total(
                sum_blocks(group[p].transpose(0, 2, 1) @ group[p], patterns[p].by_column)
                for group, patterns in zip(blocks, plan.structure.patterns, strict=True)
            )
            for p in parameters
        ]
        self._diagonals = [
            xp.clip(xp.diagonal(each, axis1=1, axis2=2), *linearization.diagonal_bounds)
            for each in self._blocks
        ]

    def _to_factors(self, parameters: Sequence[int], xs: Sequence[Working]) -> list[Working]:
        pairs = list(zip(parameters, xs, strict=True))
        return [_total(group[p](x) for p, x in pairs) for group in self._forward]

    def _to_parameter(self, parameter: int, ys: Sequence[Working]) -> Working:
        return _total(group[parameter](y) for group, y in zip(self._backward, ys, strict=True))

    def _inverse(self, parameter: int, damping: float) -> _Operator:
        blocks, diagonal = self._blocks[parameter], self._diagonals[parameter]
        # A block of low rank must stay invertible when rounded.
        floor = 16 * mx.finfo(dtype_of(blocks)).eps
        eye = library_of(blocks).eye(blocks.shape[1], dtype=blocks.dtype)
        inverse = invert_blocks(blocks + max(damping, floor) * diagonal[:, :, None] * eye)
        symmetric = 0.5 * (inverse + inverse.transpose(0, 2, 1))
        return self._plan.block_diagonal[parameter].bind(contiguous(symmetric))

    @np.errstate(all="ignore")
    def solve(self, damping: float) -> Step:
        dampings = [damping * diagonal.reshape(-1, 1) for diagonal in self._diagonals]
        changes, unfinished = self._changes(dampings, damping)
        terms = zip(changes, dampings, self._gradients, strict=True)
        predicted = 0.5 * _total((x * (d * x - g)).sum() for x, d, g in terms)
        return Step([change.flatten() for change in changes], float(predicted), unfinished)

    def _changes(self, dampings: list[Working], damping: float) -> tuple[list[Working], bool]:
        kept, e, xp = self._plan.kept, self._plan.eliminated, library_of(dampings[0])
        inverses = [self._inverse(p, damping) for p in range(len(dampings))]
        cuts = np.cumsum([self._plan.structure.sizes[p] for p in kept[:-1]]).tolist()
        kept_damping = xp.concatenate([dampings[p] for p in kept])

        def split(x: Working) -> list[Working]:
            return list(xp.split(x, cuts)) if cuts else [x]

        def to_kept(ys: Sequence[Working]) -> Working:
            return xp.concatenate([self._to_parameter(p, ys) for p in kept])

        def product(x: Working) -> Working:
            ys = self._to_factors(kept, split(x))
            if e is not None:
                absorbed = self._to_factors([e], [inverses[e](self._to_parameter(e, ys))])
                ys = [y - z for y, z in zip(ys, absorbed, strict=True)]
            return to_kept(ys) + kept_damping * x

        def precondition(x: Working) -> Working:
            return xp.concatenate([inverses[p](y) for p, y in zip(kept, split(x), strict=True)])

        right_side = -xp.concatenate([self._gradients[p] for p in kept])
        if e is not None:
            right_side += to_kept(self._to_factors([e], [inverses[e](self._gradients[e])]))
        options = self._plan.options
        solution, unfinished = _conjugate_gradients(product, precondition, right_side, options)
        changes = split(solution)
        if e is not None:
            pull = self._gradients[e] + self._to_parameter(e, self._to_factors(kept, changes))
            changes.insert(e, -inverses[e](pull))
        return changes, unfinished


def _conjugate_gradients(
    product: _Operator, precondition: _Operator, right_side: Working, options: PCG
) -> tuple[Working, bool]:
    xp = library_of(right_side)
    solution, residual = xp.zeros_like(right_side), right_side
    direction = precondition(residual)
    norm = (residual * direction).sum()
    exact = mx.finfo(dtype_of(right_side)).eps ** 2 * float(norm)
    goal = max(options.tol**2 * float(norm), exact)
    for iteration in range(options.maxiter):
        if iteration % _ITERATIONS_PER_TEST == 0:
            if xp is mx:
                mx.eval(solution, direction, norm)
            if not float(norm) > goal:
                break
        image = product(direction)
        curvature = (direction * image).sum()
        # Between tests the iteration may converge, or meet rounding: then it stands still.
        moving = (norm > exact) & (curvature > 0)
        length = xp.where(moving, norm / curvature, 0)
        solution, residual = solution + length * direction, residual - length * image
        preconditioned = precondition(residual)
        previous, norm = norm, xp.where(moving, (residual * preconditioned).sum(), 0)
        direction = preconditioned + xp.where(moving, norm / previous, 0) * direction
    return solution, float(norm) > goal
