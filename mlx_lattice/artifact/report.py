"""What an artifact holds and whether it is sound, as plain data."""

from collections import Counter
from math import isfinite
from pathlib import Path
from typing import Any

from mlx_lattice._util.files import PathLike
from mlx_lattice.artifact.io import load_lattice_artifact
from mlx_lattice.artifact.plan import RuntimePlan, plan_of, thawed
from mlx_lattice.artifact.runtime import weights


def _graph_report(plan: RuntimePlan) -> dict[str, Any]:
    return {
        "ir_version": plan.ir_version,
        **{
            side: [{"name": port.abi_name, "type": port.type, "role": port.role} for port in ports]
            for side, ports in (("inputs", plan.args), ("outputs", plan.outputs))
        },
        "op_counts": dict(Counter(op.name for op in plan.ops).most_common()),
        "ops": [
            {
                "name": op.name,
                "operands": op.operands,
                "results": op.results,
                "result_types": op.result_types,
                # JSON has no infinity, so scalar floats that are not finite become text.
                "attrs": {
                    key: str(value) if isinstance(value, float) and not isfinite(value) else value
                    for key, value in thawed(op.attrs).items()
                },
            }
            for op in plan.ops
        ],
    }


def describe(path: PathLike) -> dict[str, Any]:
    """The graph, the tensors and every fault, including weights that defy the declared types."""
    artifact = load_lattice_artifact(path)
    graph: dict[str, Any] = {}
    try:
        plan = plan_of(artifact.graph)
        graph = _graph_report(plan)
        stored = weights.resolve_weights(plan, artifact.weights)
        faults = weights.declared_shape_faults(plan, stored)
    except ValueError as error:
        faults = str(error).splitlines()
    return {
        "path": str(Path(path)),
        "valid": not faults,
        "diagnostics": faults,
        "graph_bytes": len(artifact.graph.encode()),
        "weight_bytes": sum(array.nbytes for array in artifact.weights.values()),
        "weights": [
            {
                "key": key,
                "shape": array.shape,
                "dtype": str(array.dtype).removeprefix("mlx.core."),
                "bytes": array.nbytes,
            }
            for key, array in sorted(artifact.weights.items())
        ],
        **graph,
    }
