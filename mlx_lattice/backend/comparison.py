"""Comparing the results of two routes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice.backend.route import Coarsened

# The largest error over the largest value: two roundings of the short types, and for float32 what
# another order of summation may change. Integers must be equal.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}


def evaluated(results: Iterable[Any]) -> list[mx.array]:
    """The arrays in these results, without the rows that a kernel may leave undefined."""
    defined = [
        result._replace(rows=result.rows[: result.count.item()])
        if isinstance(result, Coarsened)
        else result
        for result in results
    ]
    named: Any = tree_flatten(defined)
    arrays = [array for _, array in named]
    mx.eval(arrays)
    return arrays


class Comparison(NamedTuple):
    """The largest error over the largest value, if it is finite, and what is wrong, if anything."""

    error: float | None
    fault: str | None


def compare(
    actual: Sequence[mx.array],
    expected: Sequence[mx.array],
    tolerances: Mapping[mx.Dtype, float] = TOLERANCES,
) -> Comparison:
    """Compare arrays in pairs. NaN equals NaN."""
    largest = 0.0
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True), start=1):
        place = f"result {number} of {len(expected)}"
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            fault = f"{place} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            return Comparison(None, fault)
        errors = _relative_errors(ours, theirs)
        wrong, worst = ~(errors <= tolerances.get(theirs.dtype, 0)), float(errors.max(initial=0))
        if wrong.any():
            first = np.argwhere(wrong)[0].tolist()
            fault = f"{place}, shape {ours.shape}: {wrong.sum()} values differ, from {first} on"
            return Comparison(worst if np.isfinite(worst) else None, fault)
        largest = max(largest, worst)
    return Comparison(largest, None)


def _relative_errors(actual: mx.array, expected: mx.array) -> np.ndarray:
    ours, theirs = (
        np.asarray(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x, np.float64)
        for x in (actual, expected)
    )
    with np.errstate(all="ignore"):
        errors = np.abs(ours - theirs) / np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.where(np.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True), 0, errors)
