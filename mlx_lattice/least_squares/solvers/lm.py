"""The Levenberg–Marquardt optimiser."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import call_in, dtype_of, on_gpu, to_host, widest
from mlx_lattice.least_squares.bsr import BSR
from mlx_lattice.least_squares.errors import list_some
from mlx_lattice.least_squares.parameter import (
    Parameter,
    block_width,
    leading_group,
    moved,
    resolution,
)
from mlx_lattice.least_squares.solvers.cg import PCG
from mlx_lattice.least_squares.solvers.choice import Fastest, can_factorize
from mlx_lattice.least_squares.solvers.damping import Nielsen, TrustRegion
from mlx_lattice.least_squares.solvers.direct import Cholesky, SchurComplement
from mlx_lattice.least_squares.solvers.linear import (
    DampedSolve,
    Linearization,
    LinearSolver,
    Plan,
    Step,
    Structure,
)
from mlx_lattice.least_squares.solvers.losses import Loss
from mlx_lattice.least_squares.solvers.model import held_parameters, is_model
from mlx_lattice.least_squares.solvers.objective import (
    Evaluation,
    Objective,
    linearize,
    require_finite,
)

SOLVERS: dict[str, Callable[[], LinearSolver]] = {
    "cholesky": Cholesky,
    "schur": SchurComplement,
    "cg": PCG,
    "pcg": PCG,
}
_GENEROUS_QUALITY = 1.2


class Advance(NamedTuple):
    """One linearisation and the steps tried on it.

    Attributes:
        evaluation: The state afterwards, which is the one before if no step was accepted.
        accepted: Whether a step lowered the cost.
        negligible: The last step tried could not have lowered the cost by a useful amount.
    """

    evaluation: Evaluation
    accepted: bool
    negligible: bool


class LM:
    """Levenberg–Marquardt on the cost ``½ Σ ρ(rᵀ Ω r)``, with sparse Jacobians.

    Args:
        model: A callable, or an object with ``forward``, that returns the residual with one row per
            factor, or a tuple of such residuals. Every `Parameter` that it holds or uses is
            solved for.
        solver: `Cholesky`, `SchurComplement` or `PCG`, or ``"cholesky"``, ``"schur"`` or ``"cg"``.
            By default the one that should finish first: the Schur complement if it removes most
            unknowns and else Cholesky, or PCG where their factor would fill in.
        strategy: How the damping adapts: `Nielsen`, by default, or `TrustRegion`.
        kernel: A robust loss, `Huber` or `Cauchy`; a list gives one for each residual.
        weight: Information matrices ``Ω``, of shape ``(m, m)`` or ``(factors, m, m)``, or a number
            for all factors or for each; a list gives one for each residual.
        reject: How often a step may be retried with more damping.
        min: The least value of the diagonal that the damping scales.
        max: Its greatest value.
        allow_untouched: Leave blocks that no factor touches where they are, in place of an error.

    Attributes:
        loss: The cost after the latest step.
        last: The cost before it.
        reject_count: The attempts that the latest step rejected.
        damping: The damping of the next attempt.
    """

    def __init__(
        self,
        model: Any,
        solver: LinearSolver | str | None = None,
        strategy: Nielsen | TrustRegion | None = None,
        kernel: Loss | Sequence[Loss | None] | None = None,
        *,
        weight: Any = None,
        reject: int = 16,
        min: float = 1e-6,
        max: float = 1e32,
        allow_untouched: bool = False,
    ) -> None:
        if not is_model(model):
            raise ValueError(f"model is a {type(model).__name__}; it needs __call__ or forward.")
        if not isinstance(strategy, Nielsen | TrustRegion | None):
            raise ValueError(f"strategy is {strategy!r}; pass Nielsen() or TrustRegion().")
        if reject < 0 or not 0 < min <= max:
            raise ValueError(
                f"LM needs reject >= 0 and 0 < min <= max; got {reject}, {min}, {max}."
            )
        self.model, self.weight, self.reject = model, weight, reject
        self._solver = _chosen_solver(solver)
        self._objective = Objective(model, kernel)
        self._strategy = strategy or Nielsen()
        self._diagonal_bounds = min, max
        self._allow_untouched = allow_untouched
        self._planned: tuple[Structure, Plan] | None = None
        self._linearizations = 0
        self._latest: list[tuple[Parameter, BSR]] = []
        self._restart_damping()
        self.loss = self.last = np.float64(math.nan)
        self.reject_count = 0

    def cost(self, input: Any = None, target: Any = None, weight: Any = None) -> np.float64:
        """The cost at the current parameters. The arguments are those of `step`."""
        return np.float64(self._evaluator(input, target, weight)().cost)

    def step(self, input: Any = None, target: Any = None, weight: Any = None) -> np.float64:
        """Linearise once, and move the parameters if some damping lowers the cost.

        A rejected attempt is undone exactly, so the cost never rises.

        Args:
            input: The model's argument. A tuple is passed as several, a dict by keyword.
            target: Subtracted from the model's result.
            weight: Replaces the optimiser's ``weight`` for this step.

        Returns:
            The cost after the step.

        Raises:
            ValueError: No factor touches some block, or a residual is not finite at the start.
        """
        evaluate = self._evaluator(input, target, weight)
        self._advance(evaluate(), evaluate, tolerance=0)
        return self.loss

    def _rounding_cost(self) -> float:
        """The cost that storing the unknowns in float32 is expected to add, at the latest step."""
        total = 0.0
        for parameter, jacobian in self._latest:
            blocks, steps = np.asarray(jacobian._values), resolution(parameter)
            curvatures = np.einsum("nij,nij->nj", blocks, blocks, dtype=np.float64)
            # A rounding error is uniform over one step.
            total += 0.5 * float((curvatures * steps[jacobian._pattern.cols] ** 2).sum()) / 12
        return total

    def _restart_damping(self) -> None:
        self._schedule = self._strategy._schedule()
        self.damping = next(self._schedule)

    def _evaluator(self, input: Any, target: Any, weight: Any) -> Callable[[], Evaluation]:
        weight = self.weight if weight is None else weight
        dtype = widest(*(parameter.dtype for parameter in held_parameters(self.model).values()))
        return lambda: call_in(dtype, lambda: self._objective.evaluate(input, target, weight))

    def _advance(
        self, current: Evaluation, evaluate: Callable[[], Evaluation], tolerance: float
    ) -> Advance:
        require_finite(current)
        named = self._parameters(current)
        solve = self._linearize(current, named)
        # Damping that piled up at a minimum says nothing about a problem that has changed since.
        if self.loss == self.last != current.cost:
            self._restart_damping()
        self.loss = self.last = np.float64(current.cost)
        self.reject_count = 0
        parameters = list(named.values())
        rounding = max(mx.finfo(dtype_of(group.whitened)).eps for group in current.groups)
        floor = max(tolerance, rounding) * current.cost
        negligible = False
        while self.reject_count <= self.reject and not negligible:
            step = solve(self.damping)
            if step is not None and 0 <= step.predicted < math.inf:
                negligible = step.predicted <= floor
                trial = _attempt(parameters, step, evaluate, current.cost)
                if trial is not None:
                    quality = (current.cost - trial.cost) / max(step.predicted, math.ulp(0))
                    if quality > _GENEROUS_QUALITY and not negligible:
                        trial = _go_further(parameters, step, quality, evaluate, trial)
                    self.damping, self.loss = self._schedule.send(quality), np.float64(trial.cost)
                    return Advance(trial, accepted=True, negligible=negligible)
                negligible = negligible or _lost_in_rounding(parameters, step)
            self.reject_count += 1
            self.damping = self._schedule.send(-1)
        return Advance(current, accepted=False, negligible=negligible)

    def _parameters(self, current: Evaluation) -> dict[str, Parameter]:
        named = held_parameters(self.model)
        for parameter in current.parameters:
            if not any(parameter is known for known in named.values()):
                named[f"#{len(named)} of shape {parameter.shape}"] = parameter
        named = {name: each for name, each in named.items() if each.requires_grad and len(each)}
        if not named:
            raise ValueError("The model has no Parameter to solve for; make one with sjac=True.")
        return named

    def _linearize(self, current: Evaluation, named: dict[str, Parameter]) -> DampedSolve:
        parameters = list(named.values())
        self._linearizations += 1
        self._latest = []
        # Whether a function mixes factors hardly depends on the point: test steps 1, 2, 4, 8, ...
        check_rows = self._linearizations.bit_count() == 1
        groups = [linearize(group, parameters, check_rows) for group in current.groups]
        pairs = (pair for _, each in groups for pair in zip(parameters, each, strict=True))
        self._latest = [pair for pair in pairs if pair[0].dtype == mx.float32]
        structure = Structure(
            [[jacobian._pattern for jacobian in jacobians] for _, jacobians in groups],
            [group.node.width for group in current.groups],
            [block_width(parameter) for parameter in parameters],
        )
        if self._planned is None or not self._planned[0].equals(structure):
            for position, (name, parameter) in enumerate(named.items()):
                if group := leading_group(parameter):
                    group._require_unit(parameter.detach(), f"Parameter {name}")
                if not self._allow_untouched:
                    _require_touched(name, structure, position)
            solver = self._solver or self._default_solver(dtype_of(groups[0][0]))
            self._planned = structure, solver._plan(structure)
        blocks = [[jacobian._values for jacobian in jacobians] for _, jacobians in groups]
        residuals = [residual for residual, _ in groups]
        return self._planned[1].prepare(Linearization(residuals, blocks, self._diagonal_bounds))

    def _default_solver(self, dtype: mx.Dtype) -> LinearSolver:
        return PCG() if on_gpu(dtype) and not can_factorize() else Fastest()


class Schur(LM):
    """`LM` with `SchurComplement` as its default solver, under the name that BAE gives it."""

    def _default_solver(self, dtype: mx.Dtype) -> LinearSolver:
        return SchurComplement()


def _chosen_solver(solver: Any) -> LinearSolver | None:
    if isinstance(solver, LinearSolver | None):
        return solver
    name = solver.lower() if isinstance(solver, str) else None
    if name not in (*SOLVERS, "auto"):
        raise ValueError(
            f"solver is {solver!r}; pass Cholesky(), SchurComplement(), PCG() or one of the names "
            f"auto, {', '.join(SOLVERS)}."
        )
    return None if name == "auto" else SOLVERS[name]()


def _attempt(
    parameters: list[Parameter], step: Step, evaluate: Callable[[], Evaluation], cost: float
) -> Evaluation | None:
    """Take the step and keep it if it lowers ``cost``; else, also on an error, undo it."""
    saved = [parameter._value for parameter in parameters]
    kept = None
    try:
        for parameter, change in zip(parameters, step.changes, strict=True):
            parameter._value = moved(parameter, change)
        if all(np.isfinite(np.asarray(parameter._value)).all() for parameter in parameters):
            trial = evaluate()
            kept = trial if trial.cost < cost else None
    finally:
        if kept is None:
            for parameter, value in zip(parameters, saved, strict=True):
                parameter._value = value
    return kept


def _go_further(
    parameters: list[Parameter],
    step: Step,
    quality: float,
    evaluate: Callable[[], Evaluation],
    reached: Evaluation,
) -> Evaluation:
    """Extend a step that gained more than predicted, since that costs only one evaluation.

    Such steps are common with a robust loss. The parabola through the slope and both costs has its
    minimum at ``1 / (2 - quality)`` steps; go to two at most.
    """
    share = 1 / (2 - min(quality, 1.5)) - 1
    rest = step._replace(changes=[share * change for change in step.changes])
    return _attempt(parameters, rest, evaluate, reached.cost) or reached


def _lost_in_rounding(parameters: list[Parameter], step: Step) -> bool:
    return all(
        np.abs(to_host(change)).max()
        <= 4 * mx.finfo(parameter.dtype).eps * np.abs(to_host(parameter)).max()
        for parameter, change in zip(parameters, step.changes, strict=True)
    )


def _require_touched(name: str, structure: Structure, position: int) -> None:
    touched = np.zeros(structure.counts[position], bool)
    for group in structure.patterns:
        touched[group[position].cols] = True
    if not touched.all():
        raise ValueError(
            f"No factor touches parameter {name} at indices [{list_some(np.flatnonzero(~touched))}]"
            ", so those blocks are unconstrained. Remove them, add factors on them, or pass "
            "allow_untouched=True to leave them where they are."
        )
