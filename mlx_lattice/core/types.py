"""Per-axis values."""

import operator
from collections.abc import Sequence
from typing import Any

__all__ = ["PerAxis", "Triple", "triple"]

Triple = tuple[int, int, int]
PerAxis = int | Sequence[int]
"""One int for every axis, or one for each."""

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def per_axis(value: Any, ndim: int, *, name: str, minimum: int = INT32_MIN) -> tuple[int, ...]:
    """``value`` as one int32 for each of ``ndim`` axes."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        values = tuple(
            map(operator.index, plain if isinstance(plain, Sequence) else [plain] * ndim)
        )
    except TypeError:
        raise ValueError(f"{name} is {value!r}; pass an int or {ndim} ints.") from None
    if len(values) != ndim:
        raise ValueError(
            f"{name} is {value!r}, with {len(values)} values; pass an int or {ndim} ints."
        )
    if min(values) < minimum or max(values) > INT32_MAX:
        wanted = {0: "non-negative and ", 1: "positive and "}.get(minimum, "")
        raise ValueError(f"{name} is {value!r}; its values must be {wanted}within int32.")
    return values


def triple(value: PerAxis, *, name: str) -> Triple:
    """``value`` as three ints in x, y, z order; ``name`` is the argument that an error blames."""
    x, y, z = per_axis(value, 3, name=name)
    return x, y, z
