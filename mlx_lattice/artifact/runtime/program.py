"""A callable artifact, and the ways to get one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice._util.files import PathLike
from mlx_lattice.artifact.format.dialect import LAYOUTS
from mlx_lattice.artifact.io import LatticeArtifact, load_lattice_artifact
from mlx_lattice.artifact.plan import PlanOperation, RuntimePlan, plan_of
from mlx_lattice.artifact.runtime import kernels
from mlx_lattice.artifact.runtime.arguments import Parameter, bind
from mlx_lattice.artifact.runtime.weights import (
    Weight,
    declared_shape_faults,
    resolve_weights,
    shape_faults,
)
from mlx_lattice.core import pickling

__all__ = ["LatticeProgram", "compile_lattice_artifact", "load_lattice_program"]


class _Step(NamedTuple):
    """An operation, and the values that nothing after it needs."""

    op: PlanOperation
    kernel: kernels.Kernel
    has_weights: bool
    dead: set[str]


def _schedule(plan: RuntimePlan) -> list[_Step]:
    needed, steps = set(plan.returns), []
    for op in reversed(plan.ops):
        if op.definition.name != "weight":
            has_weights = not LAYOUTS.keys().isdisjoint(op.definition.operands)
            dead = {*op.operands, *op.results} - needed
            steps.append(_Step(op, kernels.kernel_for(op), has_weights, dead))
            needed.update(op.operands)
    return steps[::-1]


class LatticeProgram(pickling.Versioned):
    """A callable artifact. It keeps nothing from one call to the next.

    Pass arrays, by position or by input name, with **physical** coordinates. Or pass one
    `SparseTensor` for each ``NAME_coords, NAME_features, NAME_active`` triple, by position or as
    ``NAME``. One result is returned bare and several as a tuple. A sparse result is a
    `SparseTensor`, whose ``coords`` are divided by its stride as always.

    Args:
        plan: The operations.
        weights: Arrays by storage key. Each is read once, here; its shape is checked when its
            operation runs.
    """

    def __init__(self, plan: RuntimePlan, weights: Mapping[str, mx.array]) -> None:
        self.plan = plan
        self.weights = weights
        self._stored = resolve_weights(plan, weights)
        self._steps = _schedule(plan)

    @classmethod
    def from_artifact(cls, artifact: LatticeArtifact) -> "LatticeProgram":
        """Verify a loaded artifact's graph, find its weights and return its program.

        Args:
            artifact: What `load_lattice_artifact` or `export_lattice_artifact` returned.

        Raises:
            ValueError: The graph is not valid, or a weight is missing.
        """
        if not isinstance(artifact, LatticeArtifact):
            raise ValueError(
                f"artifact is a {type(artifact).__name__}; pass a LatticeArtifact, or give a path "
                "to load_lattice_program."
            )
        return cls(plan_of(artifact.graph), artifact.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan, self.weights), {"pickle_version": pickling.VERSION}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph. Results are lazy, like any other in MLX."""
        return self._run(bind(self.plan.args, args, kwargs), trusted=False)

    def call_with_trusted_sparse_inputs(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph without checking that coordinates are multiples of their stride.

        The arguments are those of a plain call. Coordinates off the stride are floored to it.
        """
        return self._run(bind(self.plan.args, args, kwargs), trusted=True)

    @ops.fused
    def _run(self, inputs: list[tuple[Parameter, Any]], *, trusted: bool) -> Any:
        values: dict[str, Any] = dict(self._stored)
        for parameter, given in inputs:
            parts = kernels.decompose(given) if len(parameter) > 1 else (given,)
            values.update(zip((argument.name for argument in parameter), parts, strict=True))
        for step in self._steps:
            try:
                values.update(self._results(step, values, trusted))
            except ValueError as error:
                raise ValueError(f"{step.op.name}: {error}") from error
            for label in step.dead:
                del values[label]
            if step.op.definition.name == "activation":
                # Nothing fuses past here. Left to grow, a chain is cut at a worse place.
                kernels.plain(values.get(step.op.results[0]))
        results = tuple(kernels.plain(values[label]) for label in self.plan.returns)
        return results[0] if len(results) == 1 else results

    def _results(self, step: _Step, values: Mapping[str, Any], trusted: bool) -> dict[str, Any]:
        op = step.op
        operands = [values[label] for label in op.operands]
        if step.has_weights:
            operands = self._with_weights_bound(op, operands)
        options = {"trusted": trusted} if op.definition.name == "sparse.make" else {}
        result = step.kernel(*operands, **options)
        return dict(zip(op.results, result if len(op.results) > 1 else [result], strict=True))

    def _with_weights_bound(self, op: PlanOperation, operands: list[Any]) -> list[Any]:
        source = operands[0]
        source = source.tensor if isinstance(source, kernels.Features) else kernels.plain(source)
        channels = source.shape[1] if len(source.shape) == 2 else None
        for fault in shape_faults(op, operands, channels):
            # A wrong width shows only at the next weight; the declared types say which is wrong.
            raise ValueError((declared_shape_faults(self.plan, self._stored) or [fault])[0])
        return [
            each.bound(op, channels or 0) if isinstance(each, Weight) else each for each in operands
        ]


def compile_lattice_artifact(artifact: LatticeArtifact) -> LatticeProgram:
    """Make a program of an artifact in memory, as `LatticeProgram.from_artifact` does.

    Args:
        artifact: What `load_lattice_artifact` or `export_lattice_artifact` returned.
    """
    return LatticeProgram.from_artifact(artifact)


def load_lattice_program(path: PathLike) -> LatticeProgram:
    """Load, verify and return the program of an artifact directory.

    Args:
        path: A directory that holds ``graph.mlir`` and ``weights.safetensors``.

    Raises:
        ValueError: A file or weight is missing or damaged, the graph is not valid, or the
            artifact is of another format version.
    """
    return LatticeProgram.from_artifact(load_lattice_artifact(path))
