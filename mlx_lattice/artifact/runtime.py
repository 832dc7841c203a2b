"""Running artifacts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice._util.files import PathLike
from mlx_lattice.artifact import _arguments, _kernels, _weights
from mlx_lattice.artifact._dialect import LAYOUTS
from mlx_lattice.artifact._verifier import verified
from mlx_lattice.artifact.io import LatticeArtifact, load_lattice_artifact
from mlx_lattice.artifact.plan import PlanOperation, RuntimePlan, _plan_of
from mlx_lattice.core.tensor import layout_of, wrap

__all__ = [
    "LatticeProgram",
    "compile_lattice_artifact",
    "load_lattice_program",
    "native_artifact_execution_available",
]


class _Step(NamedTuple):
    """An operation, and the values that nothing after it needs, whole or for their features."""

    op: PlanOperation
    kernel: _kernels.Kernel
    has_weights: bool
    dead: list[str]
    support_only: list[str]


def _schedule(plan: RuntimePlan) -> list[_Step]:
    """Letting go of a value early frees it, and lets `ops.fused` fold it into its one reader."""
    needed, read = set(plan.returns), set(plan.returns)
    steps = []
    for op in reversed(plan.ops):
        if op.definition.name == "weight":
            continue
        reads = [
            label
            for index, label in enumerate(op.operands)
            if not _kernels.reads_only_support(op, index)
        ]
        dead = [label for label in {*op.operands, *op.results} if label not in needed]
        hollow = [label for label in {*reads, *op.results} if label in needed and label not in read]
        has_weights = not LAYOUTS.keys().isdisjoint(op.definition.operands)
        steps.append(_Step(op, _kernels.kernel_for(op), has_weights, dead, hollow))
        needed.update(op.operands)
        read.update(reads)
    return steps[::-1]


class LatticeProgram:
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
        self._stored = _weights.resolve_weights(plan, weights)
        self._steps = _schedule(plan)

    @classmethod
    def from_artifact(cls, artifact: LatticeArtifact) -> "LatticeProgram":
        """Parse and verify the graph, and find its weights."""
        if not isinstance(artifact, LatticeArtifact):
            raise ValueError(
                f"artifact is a {type(artifact).__name__}; pass a LatticeArtifact, or give a path "
                "to load_lattice_program."
            )
        return cls(_plan_of(verified(artifact.graph)), artifact.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan, self.weights)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph. Results are lazy, like any other in MLX."""
        return self._run(_arguments.bind(self.plan.args, args, kwargs), trusted=False)

    def call_with_trusted_sparse_inputs(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call that floors coordinates to their declared stride instead of checking them."""
        return self._run(_arguments.bind(self.plan.args, args, kwargs), trusted=True)

    @ops.fused
    def _run(self, inputs: list[tuple[_arguments.Parameter, Any]], *, trusted: bool) -> Any:
        values: dict[str, Any] = dict(self._stored)
        for parameter, given in inputs:
            parts = _kernels.decompose(given) if len(parameter) > 1 else (given,)
            values.update(zip((argument.name for argument in parameter), parts, strict=True))
        for step in self._steps:
            try:
                values.update(self._results(step, values, trusted))
            except ValueError as error:
                raise ValueError(f"{step.op.name}: {error}") from error
            for label in step.dead:
                del values[label]
            for label in step.support_only:
                values[label] = wrap(
                    layout_of(values[label]), mx.zeros((values[label].capacity, 0))
                )
            if step.op.definition.name == "activation":
                # Nothing fuses past here. Left to grow, a chain is cut at a worse place.
                _kernels.plain(values.get(step.op.results[0]))
        results = tuple(_kernels.plain(values[label]) for label in self.plan.returns)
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
        source = source.tensor if isinstance(source, _kernels.Features) else _kernels.plain(source)
        channels = source.shape[1] if len(source.shape) == 2 else None
        for fault in _weights.shape_faults(op, operands, channels):
            # A wrong width shows only at the next weight; the declared types say which is wrong.
            raise ValueError(
                (_weights.declared_shape_faults(self.plan, self._stored) or [fault])[0]
            )
        return [
            each.bound(op, channels or 0) if isinstance(each, _weights.Weight) else each
            for each in operands
        ]


def compile_lattice_artifact(artifact: LatticeArtifact) -> LatticeProgram:
    """The program of a loaded artifact; the same as `LatticeProgram.from_artifact`."""
    return LatticeProgram.from_artifact(artifact)


def load_lattice_program(path: PathLike) -> LatticeProgram:
    """Load, verify and return the program of an artifact directory.

    Raises:
        ValueError: A file or weight is missing or damaged, the graph is not valid, or the
            artifact is of another format version.
    """
    return LatticeProgram.from_artifact(load_lattice_artifact(path))


def native_artifact_execution_available() -> bool:
    """Always true: running artifacts needs nothing beyond this package."""
    return True
