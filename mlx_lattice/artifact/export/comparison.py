"""Checking that an exported program computes what its model does."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.artifact.export import probes
from mlx_lattice.artifact.export.probes import Inputs
from mlx_lattice.artifact.export.subject import Subject
from mlx_lattice.artifact.export.tracer import added_input_values
from mlx_lattice.artifact.runtime.program import LatticeProgram
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.tensor import layout_of

# Of each output's largest value. Fused and unfused kernels round differently.
_TOLERANCES = {mx.float16: 2e-2, mx.float32: 2e-4}
# Some GPUs round the operands of a float32 mx.matmul to ten bits.
_GPU_TOLERANCE = 4e-3
# The format finds the nearest voxel by other arithmetic, so a point on a face may cross it.
_BORDERLINE_SHARE = 1e-3


def require_same_results(
    program: LatticeProgram, inputs: Inputs, expected: dict[str, Any], label: str
) -> None:
    """Raise unless ``program`` gives ``expected`` on ``inputs``, which ``label`` describes."""
    names = [argument.abi_name for argument in program.plan.args]
    results = program(*inputs.values(), **added_input_values(names, inputs))
    is_nearest = any(op.attrs.get("interpolation") == "nearest" for op in program.plan.ops)
    for (name, want), got in zip(
        expected.items(), results if len(expected) > 1 else [results], strict=True
    ):
        if fault := _mismatch(want, got, _BORDERLINE_SHARE * is_nearest):
            raise ValueError(
                f"export failed its check, and nothing was saved: on {label}, the reloaded "
                f"artifact's {name!r} {fault}. The model does something that a trace cannot see, "
                "such as reading values in Python, keeping state or drawing random numbers."
            )


def require_no_history(subject: Subject, expected: dict[str, Any]) -> None:
    """A strided tensor remembers the finer rows that it came from; an artifact does not."""
    for name, x in subject.given.items():
        if (
            isinstance(x, mx.array)
            or layout_of(x).ancestor is None
            or layout_of(x).geometry.is_padded
        ):
            continue
        inputs = probes.copied(subject.inputs) | {name: x.replace(feats=mx.array(x.feats))}
        results = subject.outputs(inputs)
        if any(_mismatch(want, results[key], 0) for key, want in expected.items()):
            raise ValueError(
                f"cannot export: the model's result depends on the finer coordinates that example "
                f"input {name!r} was downsampled from, which an artifact does not receive. Make "
                "them an input and pass it as the transposed layer's coordinates, or set "
                "expand=True to generate rows."
            )


def _mismatch(want: Any, got: Any, allowed_share: float) -> str | None:
    tolerance = _TOLERANCES.get(want.dtype, 0)
    if tolerance and mx.default_device() == mx.gpu:
        tolerance = max(tolerance, _GPU_TOLERANCE)
    if isinstance(want, SparseTensor):
        (want_coords, want), (got_coords, got) = by_coordinate(want), by_coordinate(got)
        if not np.array_equal(want_coords, got_coords):
            return "has other coordinates than the model's"
    want, got = np.asarray(want, np.float64), np.asarray(got, np.float64)
    if want.shape != got.shape:
        return f"has shape {got.shape}, and the model's has {want.shape}"
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    wrong = ~np.isclose(got, want, rtol=0, atol=tolerance * largest, equal_nan=True)
    if wrong.sum() <= allowed_share * wrong.size:
        return None
    return f"differs from the model's by up to {np.abs(got[wrong] - want[wrong]).max():.3g}"


def by_coordinate(x: SparseTensor) -> tuple[np.ndarray, mx.array]:
    """The active rows' physical coordinates and features, sorted, since row order means nothing."""
    coords = np.asarray(x.physical_coords)[: layout_of(x).geometry.size]
    order = np.lexsort(coords.T)
    return coords[order], x.feats[mx.array(order)]
