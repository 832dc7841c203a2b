"""Runs every kernel of the route in use against the reference on the CPU."""

import os
import sys
import warnings
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice._util.progress import progress_bar
from mlx_lattice.backend import current_route, using_route
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.route import ROUTE_VARIABLE
from mlx_lattice.cli._kernel_cases import FLOAT_CASES, INTEGER_CASES, Case, Sample, small_unet
from mlx_lattice.cli._layer_cases import feature_operations
from mlx_lattice.cli._machine import describe_machine

_FLOAT_DTYPES = ("float32", "float16", "bfloat16")
# The largest error over the largest value, by the result's dtype: two roundings of the short
# types, and for float32 what another order of summation may change. Integers must be equal.
_TOLERANCES = {mx.float32: 1e-4, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}

PLAN = [
    *((name, "int32", case) for name, case in INTEGER_CASES.items()),
    *((name, dtype, case) for name, case in FLOAT_CASES.items() for dtype in _FLOAT_DTYPES),
    # These two include MLX's own operations, which round the short types differently on a GPU.
    ("activations, norms, cat", "float32", feature_operations),
    ("U-Net, forward and backward", "float32", small_unet),
]

Record = dict[str, Any]


def diagnose() -> Record:
    """The machine, one record per kernel and dtype, and whether all is well."""
    machine = describe_machine()
    checks = []
    with progress_bar(enabled=sys.stderr.isatty()) as bar:
        task = bar.add_task("checking", total=len(PLAN), status="")
        for name, dtype, case in PLAN:
            bar.update(task, status=f"{name}, {dtype}")
            checks.append({"kernel": name, "dtype": dtype, **_check(case, getattr(mx, dtype))})
            bar.advance(task)

    problems = []
    wanted = os.environ.get(ROUTE_VARIABLE, "").strip().lower() or machine["device"]
    if (wanted, machine["route"]) == ("cpu", "reference"):
        problems.append("The C++ extension did not load, so the reference route took its place.")
    ok = not problems and all(check["status"] == "ok" for check in checks)
    return {"ok": ok, "machine": machine, "checks": checks, "problems": problems}


def _check(case: Case, dtype: mx.Dtype) -> Record:
    with using_route("reference"), mx.stream(mx.cpu):
        expected = _results(case, dtype)
    # Forgetting makes each case answer for every shader that it uses.
    selfcheck.forget()
    with warnings.catch_warnings(action="ignore", category=selfcheck.ShaderWarning):
        record = _compare(case, dtype, expected)
    if failures := selfcheck.failures():
        # The reference has stood in, so run the shaders themselves to show what they do.
        with selfcheck.disabled():
            record = _compare(case, dtype, expected)
        if record["status"] == "ok":
            variant, reason = next(iter(failures.items()))
            record.update(status="fell back", detail=f"the first-use check {variant} {reason}")
    return record


def _results(case: Case, dtype: mx.Dtype) -> list[mx.array]:
    leaves: Any = tree_flatten(list(case(current_route(), Sample(dtype))))
    arrays = [array for _, array in leaves]
    mx.eval(arrays)
    return arrays


def _compare(case: Case, dtype: mx.Dtype, expected: list[mx.array]) -> Record:
    try:
        actual = _results(case, dtype)
    except Exception as error:
        return {"status": "error", "error": None, "detail": f"{type(error).__name__}: {error}"}
    largest = 0.0
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True), start=1):
        place = f"result {number} of {len(expected)}"
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            detail = f"{place} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            return {"status": "mismatch", "error": None, "detail": detail}
        errors = _relative_errors(ours, theirs)
        wrong = ~(errors <= _TOLERANCES.get(theirs.dtype, 0))
        if wrong.any():
            first = np.argwhere(wrong)[0].tolist()
            detail = f"{place}, shape {ours.shape}: {wrong.sum()} values differ, from {first} on"
            worst = float(errors.max()) if np.isfinite(errors).all() else None
            return {"status": "mismatch", "error": worst, "detail": detail}
        largest = max(largest, float(errors.max()))
    return {"status": "ok", "error": largest, "detail": None}


def _relative_errors(actual: mx.array, expected: mx.array) -> np.ndarray:
    ours, theirs = (
        np.atleast_1d(np.asarray(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x, np.float64))
        for x in (actual, expected)
    )
    return np.abs(ours - theirs) / (np.abs(theirs).max() or 1)
