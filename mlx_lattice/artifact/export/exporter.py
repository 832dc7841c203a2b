"""The steps of an export: trace twice, reload, compare and save."""

import tempfile
import traceback
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_lattice._util.files import PathLike
from mlx_lattice._util.folders import check_artifact_folder
from mlx_lattice.artifact.export import probes
from mlx_lattice.artifact.export.builder import InexpressibleError, same_values
from mlx_lattice.artifact.export.comparison import require_no_history, require_same_results
from mlx_lattice.artifact.export.probes import Inputs
from mlx_lattice.artifact.export.recording import Recording
from mlx_lattice.artifact.export.subject import Subject
from mlx_lattice.artifact.export.tracer import Tracer
from mlx_lattice.artifact.io import LatticeArtifact, save_lattice_artifact
from mlx_lattice.artifact.runtime.program import load_lattice_program
from mlx_lattice.backend.mlx_internals import uncompiled
from mlx_lattice.engine.hooks import intercepting

__all__ = ["export_lattice_artifact"]


def export_lattice_artifact(
    model: Callable[..., Any], example_input: Any, path: PathLike
) -> LatticeArtifact:
    """Trace ``model`` and save it as an artifact, once that is shown to compute the same.

    The saved files are loaded again and compared with the model, on the example and on a different
    cloud. If anything fails, ``path`` is left as it was.

    Args:
        model: A module in evaluation mode, float or quantised, or a function. It returns a
            `SparseTensor` or an array, or a tuple, list or dict of them.
        example_input: A `SparseTensor` or an array; a tuple of them for several arguments, or a
            dict for keyword arguments. It fixes dtypes, channel counts and strides, not sizes.
        path: The directory to write.

    Returns:
        What was saved.

    Raises:
        ValueError: The model does something that the format cannot express, which is named; its
            graph depends on the input's values or size; or the artifact gave other results.
    """
    check_artifact_folder(path)
    subject = Subject(model, example_input)
    with uncompiled():
        artifact = _checked_trace(subject)
    save_lattice_artifact(path, artifact.graph, artifact.weights)
    return artifact


def _checked_trace(subject: Subject) -> LatticeArtifact:
    expected = subject(subject.inputs)
    mx.eval(expected)  # Lazy constants that the model closes over now become plain arrays.
    small = probes.thinned(subject.inputs)
    other = probes.altered(small)
    artifact = _stable_trace(subject, small, other)
    for key, weight in artifact.weights.items():
        # The comparisons below take NaN to equal NaN.
        if mx.isnan(weight).any():
            raise ValueError(f"cannot export: the weights {key!r} hold NaN; use an intact model.")
    with tempfile.TemporaryDirectory() as scratch:
        save_lattice_artifact(scratch, artifact.graph, artifact.weights)
        program = load_lattice_program(scratch)
    require_same_results(program, subject.inputs, expected, "the example")
    require_same_results(program, other, subject(other), "a second cloud")
    require_no_history(subject, expected)
    return artifact


def _trace(subject: Subject, inputs: Inputs, *, infer_batch_size: bool) -> LatticeArtifact:
    recording = Recording(subject.parameters)
    inputs = probes.copied(inputs)
    for name, value in inputs.items():
        (recording.array_input if isinstance(value, mx.array) else recording.sparse_input)(
            name, value
        )
    tracer = Tracer(recording, infer_batch_size=infer_batch_size)
    try:
        with intercepting(tracer):
            outputs = subject.outputs(inputs)
        values = {name: tracer.output(result) for name, result in outputs.items()}
        return recording.builder.finish(values)
    except InexpressibleError as error:
        advice = "Replace it, or export the parts of the model before and after it."
        if any(each.training and type(each) is nn.Dropout for each in subject.modules.values()):
            advice = "The model has a Dropout in training mode: call model.eval() first."
        raise ValueError(
            f"cannot export: the artifact format cannot express {error}{_place(subject, error)}. "
            f"{advice}"
        ) from error


def _place(subject: Subject, error: Exception) -> str:
    """The innermost module that was running when ``error`` was raised."""
    names = {id(module): name for name, module in subject.modules.items() if name}
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    for module in reversed(running):
        if id(module) in names:
            return f", reached at {names[id(module)]} ({type(module).__name__})"
    return ""


def _stable_trace(subject: Subject, first: Inputs, second: Inputs) -> LatticeArtifact:
    """The graph that both inputs give. Whatever Python reads of an input shows as a difference."""
    for infer_batch_size in (True, False):
        one, other = (
            _trace(subject, x, infer_batch_size=infer_batch_size) for x in (first, second)
        )
        difference = _difference(one, other)
        if difference is None:
            return one
    raise ValueError(
        f"cannot export: tracing on two clouds gave different {difference}. The model branches "
        "on, or makes a constant of, its input's values or size (with .item(), .shape or NumPy), "
        "or draws random numbers; an artifact has neither control flow nor such constants."
    )


def _difference(one: LatticeArtifact, other: LatticeArtifact) -> str | None:
    for lines in zip(one.graph.splitlines(), other.graph.splitlines(), strict=False):
        if lines[0] != lines[1]:
            first, second = (line.partition(" : (")[0].strip()[:160] for line in lines)
            return f"operations ('{first}' and '{second}')"
    for key, array in one.weights.items():
        if not same_values(array, other.weights[key]):
            return f"values of the constant {key!r}"
    return None
