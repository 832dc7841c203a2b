"""Stepping until the cost stops falling."""

import time
from dataclasses import dataclass
from typing import Any

from mlx_lattice._util.progress import progress_bar
from mlx_lattice.least_squares.pickling import Pickled
from mlx_lattice.least_squares.solvers.lm import LM
from mlx_lattice.least_squares.solvers.objective import require_finite

# Rounding matters once it is this share of the cost, and 1% of a factor's standard deviation.
_SHARE_OF_COST, _COST_PER_FACTOR = 1e-2, 0.5e-4


@dataclass(frozen=True)
class Summary(Pickled):
    """What `solve` did. The solution itself is in the model's parameters.

    Attributes:
        costs: The cost at the start and after each accepted step.
        reason: Why it stopped. ``"converged"``: a step changed the cost by less than the
            tolerance. ``"target_cost"``: the cost is low enough. ``"max_steps"``: it was still
            falling. ``"stalled"``: every attempt at a step was rejected. ``"rounding"``: it
            stopped because float32 is too coarse for these values; use float64, or move the origin.
        rejected: The attempts that were undone.
        solver: The linear solver that ran; None if no step was tried.
        seconds: The time that it took.
    """

    costs: tuple[float, ...]
    reason: str
    rejected: int
    solver: str | None
    seconds: float

    @property
    def initial_cost(self) -> float:
        """The cost at the start."""
        return self.costs[0]

    @property
    def final_cost(self) -> float:
        """The cost at the end."""
        return self.costs[-1]

    @property
    def steps(self) -> int:
        """The number of accepted steps."""
        return len(self.costs) - 1

    @property
    def converged(self) -> bool:
        """Whether it stopped at a minimum or at the target cost."""
        return self.reason in ("converged", "target_cost")


def solve(
    model: Any,
    input: Any = None,
    target: Any = None,
    *,
    max_steps: int = 100,
    tolerance: float = 1e-6,
    target_cost: float = 0.0,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Minimise a model's cost with Levenberg–Marquardt, updating its parameters in place.

    Args:
        model: A model as `LM` takes it, or an `LM`.
        input: The model's argument. A tuple is passed as several, a dict by keyword.
        target: Subtracted from the model's result.
        max_steps: The most steps to take; 0 only evaluates the cost.
        tolerance: Stop when a step changes the cost by less than this share of it.
        target_cost: Stop when the cost is at most this.
        progress: Show the steps and the cost on stderr.
        **options: Arguments of `LM`, such as ``weight``, ``kernel`` and ``solver``.

    Returns:
        The costs along the way and the reason for stopping.
    """
    if max_steps < 0 or not 0 <= tolerance < 1:
        raise ValueError(
            f"solve needs max_steps >= 0 and 0 <= tolerance < 1; got {max_steps} and {tolerance}."
        )
    if isinstance(model, LM) and options:
        raise ValueError(f"Pass {', '.join(options)} to LM itself, or pass solve the model.")
    started = time.perf_counter()
    optimizer = model if isinstance(model, LM) else LM(model, **options)
    evaluate = optimizer._evaluator(input, target, None)
    current = evaluate()
    require_finite(current)
    costs, rejected = [current.cost], 0
    reason = "target_cost" if current.cost <= target_cost else None
    with progress_bar(enabled=progress) as bar:
        task = bar.add_task("Solving", total=max_steps, status=f"cost {current.cost:.8g}")
        while reason is None and len(costs) <= max_steps:
            current, accepted, negligible = optimizer._advance(current, evaluate, tolerance)
            rejected += optimizer.reject_count
            if accepted:
                costs.append(current.cost)
                bar.update(task, advance=1, status=f"cost {current.cost:.8g}")
            if current.cost <= target_cost:
                reason = "target_cost"
            elif negligible and not (accepted and _gaining_speed(costs)):
                reason = "converged"
            elif not accepted:
                reason = "stalled"
        bar.update(task, total=len(costs) - 1)
    if reason in ("converged", "stalled"):
        factors = sum(group.node.rows for group in current.groups)
        if is_too_coarse(optimizer._rounding_cost(), current.cost, factors):
            reason = "rounding"
    solver = optimizer._planned[1].name if optimizer._planned else None
    seconds = time.perf_counter() - started
    return Summary(tuple(costs), reason or "max_steps", rejected, solver, seconds)


def is_too_coarse(rounding: float, cost: float, factors: int) -> bool:
    """Whether an error of this size in the cost leaves the minimum in doubt."""
    return rounding > max(_SHARE_OF_COST * cost, _COST_PER_FACTOR * factors)


def _gaining_speed(costs: list[float]) -> bool:
    """A step may be small only because of the damping; then the next ones grow."""
    return len(costs) < 3 or costs[-2] - costs[-1] > 2 * (costs[-3] - costs[-2])
