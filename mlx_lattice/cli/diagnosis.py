"""Runs every kernel of the route in use against the reference."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_lattice._util.progress import progress_bar
from mlx_lattice.backend import current_route, reference
from mlx_lattice.backend.cases import CASES, Sample, solve
from mlx_lattice.backend.comparison import compare, evaluated
from mlx_lattice.backend.metal import selfcheck, tiles
from mlx_lattice.backend.metal.matrix_unit import matrix_unit
from mlx_lattice.backend.mlx_internals import can_see_graph
from mlx_lattice.cli._layer_checks import feature_operations, small_unet
from mlx_lattice.cli.machine import describe_machine

Check = Callable[[], list[mx.array]]
"""Gives arrays that are the same on every route."""
Record = dict[str, Any]


def _at_every_size(kernel: str, dtype: mx.Dtype) -> list[mx.array]:
    function = getattr(current_route(), kernel)
    every_size = CASES[kernel].sizes
    arrays = [array for sizes in every_size for array in solve(function, kernel, dtype, *sizes)]
    if kernel == "gather_gemm":
        # Metal has another shader for clouds that are too large for a check.
        with tiles.in_slabs():
            arrays += solve(function, kernel, dtype, *every_size[1])
    return arrays


PLAN: list[tuple[str, str, Check]] = [
    *(
        (kernel, str(dtype).removeprefix("mlx.core."), partial(_at_every_size, kernel, dtype))
        for kernel, case in CASES.items()
        for dtype in case.dtypes
    ),
    # These two include MLX's own operations, which round the short types differently on a GPU.
    ("activations, norms, cat", "float32", lambda: evaluated(feature_operations(Sample()))),
    ("U-Net, forward and backward", "float32", lambda: evaluated(small_unet(Sample()))),
]


def diagnose() -> Record:
    """The machine, one record per kernel and dtype, and whether all is well."""
    machine = describe_machine()
    checks = []
    with progress_bar(enabled=sys.stderr.isatty()) as bar:
        task = bar.add_task("checking", total=len(PLAN), status="")
        for name, dtype, check in PLAN:
            bar.update(task, status=f"{name}, {dtype}")
            checks.append({"kernel": name, "dtype": dtype, **_judge(check)})
            if "matrix_unit" in machine and matrix_unit() == "simdgroup":
                # A program that had met this check's failure would do without the other unit.
                machine["matrix_unit"] = "simdgroup"
            bar.advance(task)

    problems = []
    if not can_see_graph():
        problems.append("The C++ extension did not load. To mend it, run: mlx-lattice rebuild")
    ok = not problems and all(check["status"] == "ok" for check in checks)
    return {
        "ok": ok,
        "machine": machine,
        "checks": checks,
        "problems": problems,
        "pytorch": _pytorch(),
    }


def _pytorch() -> str:
    """How `mlx_lattice.torch` passes tensors to MLX here. With MPS, this runs its check."""
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed; only mlx_lattice.torch needs it."
    try:
        from mlx_lattice.torch.exchange import describe_devices
    except Exception as error:
        return f"PyTorch does not import: {error}"
    return describe_devices()


def _judge(check: Check) -> Record:
    with reference.as_oracle():
        expected = check()
    # Forgetting makes each check answer for every shader that it uses.
    selfcheck.forget()
    with warnings.catch_warnings(action="ignore", category=selfcheck.ShaderWarning):
        record = _compare(check, expected)
    if failures := selfcheck.failures():
        # The reference has stood in, so run the shaders themselves to show what they do.
        with selfcheck.disabled():
            record = _compare(check, expected)
        if record["status"] == "ok":
            variant, reason = next(iter(failures.items()))
            record.update(status="fell back", detail=f"the first-use check {variant} {reason}")
    return record


def _compare(check: Check, expected: list[mx.array]) -> Record:
    try:
        actual = check()
    except Exception as error:
        return {"status": "error", "error": None, "detail": f"{type(error).__name__}: {error}"}
    largest, fault = compare(actual, expected)
    return {"status": "mismatch" if fault else "ok", "error": largest, "detail": fault}
