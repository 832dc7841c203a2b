"""Errors for operations that cannot be differentiated, and for what cannot be used."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["FactorError", "FileError", "TracingError"]


class TracingError(ValueError, TypeError):
    """An operation on a tracked value that would make its Jacobian wrong."""


class FactorError(ValueError):
    """Some factors cannot be used. A reader of files turns their indices into lines.

    Args:
        fault: What is wrong.
        factors: Their rows in the residual.
        advice: How to mend it.
        residual: Which residual it is, if the model returns several.
    """

    def __init__(
        self, fault: str, factors: np.ndarray, advice: str, residual: int | None = None
    ) -> None:
        if isinstance(residual, str):  # As in a pickle of version 1.
            residual = int(residual.split()[-1]) if residual else None
        noun = "factor" if len(factors) == 1 else "factors"
        group = "" if residual is None else f" of residual {residual}"
        super().__init__(f"{fault} at {noun} {list_some(factors)}{group}. {advice}")
        self.fault, self.factors, self.advice, self.residual = fault, factors, advice, residual

    def __reduce__(self) -> Any:
        return type(self), (self.fault, self.factors, self.advice, self.residual)


class FileError(ValueError):
    """A fault at a known line of a problem's file.

    Args:
        path: The file.
        line: The line's number, from 1.
        fault: What is wrong there.
    """

    def __init__(self, path: Path, line: int, fault: str) -> None:
        super().__init__(f"{path}, line {line}: {fault}")
        self._parts = path, line, fault

    def __reduce__(self) -> Any:
        return type(self), self._parts


def unsupported(operation: str) -> TracingError:
    """The error for an operation that only a `psjac` function can differentiate."""
    return TracingError(
        f"{operation} is not supported on a tracked value outside @psjac. Move it into a @psjac "
        "function, or call .detach() to get the numbers without their derivative."
    )


def mixes_factors(name: str, evidence: str) -> TracingError:
    """The error for a function in which one factor's row reaches another's."""
    return TracingError(
        f"{name} mixes factors: {evidence}. Row i of its result may depend only on row i of each "
        "tracked argument: work on trailing dimensions, and choose rows by indexing outside it."
    )


def list_some(items: Sequence[Any] | np.ndarray, limit: int = 20) -> str:
    """The first few items, for a message."""
    listed = ", ".join(str(item) for item in items[:limit])
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
