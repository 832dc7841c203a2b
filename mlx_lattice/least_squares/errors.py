"""Errors for operations that cannot be differentiated, and for factors that cannot be used."""

import dis
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np


class TracingError(ValueError, TypeError):
    """An operation on a tracked value that would make its Jacobian wrong."""


class FactorError(ValueError):
    """Some factors cannot be used. A reader of files turns their indices into lines."""

    def __init__(self, fault: str, factors: np.ndarray, advice: str, group: str = "") -> None:
        noun = "factor" if len(factors) == 1 else "factors"
        super().__init__(f"{fault} at {noun} {list_some(factors)}{group}. {advice}")
        self.fault, self.factors, self.advice, self._group = fault, factors, advice, group

    def __reduce__(self) -> Any:
        return type(self), (self.fault, self.factors, self.advice, self._group)


def unsupported(operation: str) -> TracingError:
    return TracingError(
        f"{operation} is not supported on a tracked value outside @psjac. Move it into a @psjac "
        "function, or call .detach() to get the numbers without their derivative."
    )


def mixes_factors(name: str, evidence: str) -> TracingError:
    return TracingError(
        f"{name} mixes factors: {evidence}. Row i of its result may depend only on row i of each "
        "tracked argument: work on trailing dimensions, and choose rows by indexing outside it."
    )


def running_operation(frame: FrameType) -> str:
    """The operator or native ``function()`` that ``frame`` is in, which has no frame of its own."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    call = code[-1]
    if "CALL" not in call.opname:
        return f"Operator {call.argrepr}"
    # The callee is what the call's source text starts with.
    names = [
        each.argval
        for each in code
        if each.opname.startswith("LOAD_")
        and isinstance(each.argval, str)
        and _starts_with(call, each)
    ]
    if not names:
        return "This MLX function()"
    if len(names) == 1:
        callee = {**frame.f_globals, **frame.f_locals}.get(names[0])
        return f"{getattr(callee, '__name__', names[0])}()"
    return f"{'.'.join(names)}()"


def _starts_with(call: dis.Instruction, part: dis.Instruction) -> bool:
    whole, piece = call.positions, part.positions
    if whole is None or piece is None:
        return False
    return (whole.lineno, whole.col_offset) == (piece.lineno, piece.col_offset)


def list_some(items: Sequence[Any] | np.ndarray, limit: int = 20) -> str:
    """The first few items, for a message."""
    listed = ", ".join(str(item) for item in items[:limit])
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
