"""Calling a program on named arrays, and naming its results as arrays."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from mlx_lattice.artifact.runtime.kernels import Coords, plain
from mlx_lattice.artifact.runtime.program import LatticeProgram
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.tensor import layout_of


def _narrowed(name: str, array: mx.array, *, is_points: bool) -> mx.array:
    """NumPy's default types as the format's. Survey points keep their double precision."""
    if array.dtype == mx.float64 and not is_points:
        return array.astype(mx.float32, stream=mx.cpu)
    if array.dtype == mx.int64:
        if not np.array_equal(array, array.astype(mx.int32)):
            raise ValueError(f"input {name!r} has values outside the range of int32.")
        return array.astype(mx.int32)
    return array


def replay(program: LatticeProgram, inputs: Mapping[str, mx.array]) -> dict[str, mx.array]:
    """The results by name. A sparse one is three arrays, with physical coordinates."""
    plan = program.plan
    labels = {op.operands[0] for op in plan.ops if op.definition.name.endswith("voxelize")}
    points = {argument.abi_name for argument in plan.args if argument.name in labels}
    results = program(**{k: _narrowed(k, v, is_points=k in points) for k, v in inputs.items()})
    arrays = {}
    for output, result in zip(
        plan.outputs, results if plan.outputs[1:] else [results], strict=True
    ):
        name = output.abi_name
        if isinstance(result, SparseTensor):
            count = layout_of(result).geometry.size
            arrays[f"{name}.coords"] = plain(Coords(result))[:count]
            arrays[f"{name}.features"] = result.feats[:count]
            arrays[f"{name}.active"] = result.active_rows
        else:
            arrays[name] = result
    mx.eval(arrays)
    return arrays
