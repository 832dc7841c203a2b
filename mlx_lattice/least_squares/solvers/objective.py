"""The cost ``½ Σ ρ(rᵀ Ω r)`` of a model's residuals, and its linearisation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import (
    Working,
    contiguous,
    dtype_of,
    library_of,
    to_host,
    working,
)
from mlx_lattice.least_squares.bsr import BSR
from mlx_lattice.least_squares.differentiation import differentiate, root_of
from mlx_lattice.least_squares.errors import FactorError
from mlx_lattice.least_squares.parameter import Parameter
from mlx_lattice.least_squares.solvers.information import Whitener
from mlx_lattice.least_squares.solvers.losses import Loss
from mlx_lattice.least_squares.solvers.model import call, used_parameters
from mlx_lattice.least_squares.tracking.graph import Node, dtype_among
from mlx_lattice.least_squares.tracking.pullback import identity_seed


class Group(NamedTuple):
    """One of a model's residuals, evaluated.

    Attributes:
        node: The residual's record.
        root: The square root of its information matrices, if it has any.
        whitened: ``Lᵀ r``, as (width, factors).
        squares: ``rᵀ Ω r`` of each factor.
        loss: Its robust loss, if it has one.
        position: Which residual this is, if the model has several.
    """

    node: Node
    root: Working | None
    whitened: Working
    squares: np.ndarray
    loss: Loss | None
    position: int | None


class Evaluation(NamedTuple):
    """A model's residuals, their cost, and the parameters that they use."""

    groups: list[Group]
    cost: float
    parameters: list[Parameter]


class Objective:
    """Evaluates a model at the current values of its parameters."""

    def __init__(self, model: Any, kernel: Any) -> None:
        losses = kernel if isinstance(kernel, list | tuple) else [kernel]
        if not all(loss is None or isinstance(loss, Loss) for loss in losses):
            raise ValueError(f"kernel is {kernel!r}; pass Huber(delta), Cauchy(delta) or None.")
        self._model, self._kernel = model, kernel
        self._whiteners: dict[int, Whitener] = {}

    def evaluate(self, input: Any, target: Any, weight: Any) -> Evaluation:
        output = call(self._model, input)
        several = isinstance(output, tuple | list)
        outputs = list(output) if several else [output]
        if not outputs:
            raise ValueError("The model returned no residual.")
        targets, weights = (
            _for_each(value, len(outputs), name) if several else [value]
            for name, value in (("target", target), ("weight", weight))
        )
        losses = _for_each(self._kernel, len(outputs), "kernel")
        nodes = [
            root_of(residual if goal is None else residual - goal)
            for residual, goal in zip(outputs, targets, strict=True)
        ]
        dtype = dtype_among(nodes)
        groups, cost = [], 0.0
        for position, (node, information, loss) in enumerate(
            zip(nodes, weights, losses, strict=True)
        ):
            root, label = None, position if several else None
            if information is not None:
                whitener = self._whiteners.setdefault(position, Whitener(label))
                root = whitener.root(information, node.rows, node.width, dtype)
            whitened = contiguous(working(node.value, dtype).reshape(node.rows, node.width).T)
            with np.errstate(all="ignore"):
                if root is not None:
                    whitened = (root * whitened[:, None]).sum(axis=0)
                squares = np.square(to_host(whitened)).sum(axis=0)
                cost += 0.5 * float((squares if loss is None else loss(squares)).sum())
            groups.append(Group(node, root, whitened, squares, loss, label))
        return Evaluation(groups, cost, [each for node in nodes for each in used_parameters(node)])


def _for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items; pass one for each of {count} residuals.")
    return value


def require_finite(evaluation: Evaluation) -> None:
    """Raise an error that names the factors if the cost is infinite or NaN."""
    if math.isfinite(evaluation.cost):
        return
    # If no square is infinite, their sum or a loss overflowed: then blame the largest.
    largest = max(np.nanmax(group.squares, initial=0) for group in evaluation.groups)
    overflow = all(np.isfinite(group.squares).all() for group in evaluation.groups)
    for group in evaluation.groups:
        factors = np.flatnonzero(
            group.squares == largest if overflow else ~np.isfinite(group.squares)
        )
        if factors.size:
            advice = "Look for NaN, an overflow or a division by zero, such as a depth of 0."
            raise FactorError("Non-finite residual", factors, advice, group.position)


def linearize(
    group: Group, parameters: Sequence[Parameter], check_rows: bool
) -> tuple[Working, list[BSR]]:
    """The weighted residual, (factors, width), and its Jacobians in the solver's coordinates."""
    node, residual = group.node, group.whitened
    dtype = dtype_of(residual)
    seed = identity_seed(node, dtype) if group.root is None else group.root
    if group.loss is not None:
        scale = working(np.sqrt(group.loss.slope(group.squares)), dtype)
        seed, residual = seed * scale, residual * scale
    seed = library_of(seed).broadcast_to(seed, (node.width, node.width, node.rows))
    jacobians = differentiate(node, seed, parameters, centred=True, check_rows=check_rows)
    residual = contiguous(residual.T)
    if dtype == mx.float32:
        mx.eval(residual, [jacobian._values for jacobian in jacobians])
    for jacobian in jacobians:
        finite = np.isfinite(np.asarray(jacobian._values))
        if not finite.all():
            factors = np.unique(jacobian._pattern.rows[~finite.all(axis=(1, 2))])
            advice = "Look for an overflow, or a square root or a norm of zero."
            raise FactorError("Non-finite Jacobian", factors, advice, group.position)
    return residual, jacobians
