"""What problems that come from files have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.least_squares.arrays import cast
from mlx_lattice.least_squares.errors import FactorError, FileError
from mlx_lattice.least_squares.pickling import Pickled
from mlx_lattice.least_squares.problems.text import write_lines
from mlx_lattice.least_squares.solvers.lm import LM
from mlx_lattice.least_squares.solvers.loop import Summary, is_too_coarse, solve
from mlx_lattice.least_squares.solvers.model import held_parameters

# Within this many times its own spread of the origin, a problem loses at most three bits.
_NEAR = 8


class Problem(Pickled, ABC):
    """A model that was read from a file, by `read_problem`. Calling it gives its residual.

    Attributes:
        format: ``"bal"``, ``"g2o"`` or ``"toro"``.
        counts: How many of each thing it has.
        weight: Its information matrices, or None.
        untouched: The unknowns that no factor touches, by kind, numbered as in the file.
        origin: The point that the positions in its parameters are measured from. It is zero unless
            the file lies so far away that digits would be lost, as in UTM coordinates.
    """

    format: str
    counts: dict[str, int]
    weight: Any = None
    untouched: dict[str, list[int]]
    origin: np.ndarray

    def __init__(self, path: Path) -> None:
        self._path, self._initial_positions = path, self._positions()

    @abstractmethod
    def __call__(self) -> Any:
        """The tracked residual, before weighting."""

    def solve(self, **options: Any) -> Summary:
        """`solve` with the file's information matrices; untouched unknowns stay where they are.

        Args:
            **options: Arguments of `solve` and `LM`.

        Raises:
            ValueError: A factor cannot be used, and the message gives its line in the file. Or
                float32 is too coarse to reach the minimum.
        """
        defaults = {"weight": self.weight, "allow_untouched": True, **self._solver_defaults()}
        options = defaults | options
        try:
            summary = solve(self, **options)
        except FactorError as error:
            line, factor = self._locate(error.residual or 0, error.factors[0])
            others = len(error.factors) - 1
            more = f", and {others} more" if others else ""
            fault = f"{error.fault} at {factor}{more}. {error.advice}"
            raise FileError(self._path, line, fault) from None
        if summary.reason == "rounding" or self._is_misjudged(summary, options):
            raise ValueError(
                f"{self._path} is too large for the precision of its measurements in float32: at a "
                f"cost of {summary.final_cost:.6g}, rounding hides the minimum. Use float64."
            )
        return summary

    def _is_misjudged(self, summary: Summary, options: dict[str, Any]) -> bool:
        """Whether float64, which does not round the measurements, finds another final cost."""
        narrow = [(x, x.data) for x in held_parameters(self).values() if x.dtype == mx.float32]
        if not (narrow and summary.converged):
            return False
        try:
            for parameter, value in narrow:
                parameter._value = cast(value, mx.float64)
            exact = LM(self, weight=options["weight"], kernel=options.get("kernel")).cost()
        finally:
            for parameter, value in narrow:
                parameter._value = value
        factors = self.counts.get("edges") or self.counts["observations"]
        return is_too_coarse(abs(exact - summary.final_cost), summary.final_cost, factors)

    def save(self, path: PathLike) -> None:
        """Write the problem at its current values, in the format that it was read from.

        Only the unknowns change: the measurements, the comments and all other records are kept.

        Args:
            path: The file, which is compressed if its name ends in ``.bz2`` or ``.gz``.
        """
        write_lines(Path(path), self._lines())

    def plot(self, path: PathLike, summary: Summary) -> None:
        """Draw the problem as read and as it is now, and the costs. Needs the ``plot`` extra.

        Args:
            path: The picture, whose suffix gives its format.
            summary: What `solve` returned.
        """
        figure = require("matplotlib.figure", extra="plot").Figure((13, 4.4), layout="constrained")
        before, after, history = figure.subplots(1, 3)
        stages = (
            (before, self._initial_positions, f"Before: cost {summary.initial_cost:.6g}"),
            (after, self._positions(), f"After: cost {summary.final_cost:.6g}"),
        )
        for axes, positions, title in stages:
            self._draw(axes, positions)
            axes.set(title=title, aspect="equal")
        history.plot(summary.costs, marker=".")
        scale = "log" if summary.final_cost > 0 else "linear"
        history.set(title="Cost", xlabel="step", yscale=scale)
        history.locator_params(axis="x", integer=True)
        figure.suptitle(self._path.name, parse_math=False)
        with atomic_path(path) as scratch:
            figure.savefig(scratch, dpi=120, format=Path(path).suffix[1:] or "png")

    def _solver_defaults(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _locate(self, residual: int, factor: int) -> tuple[int, str]:
        """A factor's line, and its name in the file's terms."""

    @abstractmethod
    def _lines(self) -> Iterator[str]:
        """The lines of the file."""

    @abstractmethod
    def _positions(self) -> np.ndarray:
        """The current places of the unknowns, for `_draw`."""

    @abstractmethod
    def _draw(self, axes: Any, positions: np.ndarray) -> None: ...


def far_origin(positions: np.ndarray) -> np.ndarray:
    """The middle of the positions if that is far from zero, and else zero."""
    middle = np.median(positions, axis=0)
    spread = np.percentile(np.abs(positions - middle).max(axis=1), 75)
    return middle if np.abs(middle).max() > _NEAR * spread else np.zeros_like(middle)


def widest_plane(positions: np.ndarray) -> list[int]:
    """The two axes along which the bulk of the positions spreads most."""
    low, high = np.percentile(positions, [5, 95], axis=0)
    return sorted(np.argsort(high - low)[-2:].tolist())
