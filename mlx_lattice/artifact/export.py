"""Exporting a model as an artifact, by tracing it."""

import inspect
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice._util.files import PathLike
from mlx_lattice._util.folders import CONFIG, GRAPH, WEIGHTS
from mlx_lattice.artifact import _probes
from mlx_lattice.artifact._builder import InexpressibleError, element_of, same_values
from mlx_lattice.artifact._mlx_graph import uncompiled
from mlx_lattice.artifact._probes import Inputs
from mlx_lattice.artifact._recording import Recording
from mlx_lattice.artifact._tracer import Tracer, added_input_values
from mlx_lattice.artifact.io import LatticeArtifact, save_lattice_artifact
from mlx_lattice.artifact.runtime import LatticeProgram, load_lattice_program
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.hooks import intercepting

__all__ = ["export_lattice_artifact"]

# Of each output's largest value. Fused and unfused kernels round differently.
_TOLERANCES = {mx.float16: 2e-2, mx.float32: 2e-4}
# Some GPUs round the operands of a float32 mx.matmul to ten bits.
_GPU_TOLERANCE = 4e-3
# The format finds the nearest voxel by other arithmetic, so a point on a face may cross it.
_BORDERLINE_SHARE = 1e-3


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
    is_model = all(Path(path, name).exists() for name in (CONFIG, WEIGHTS))
    if is_model and not Path(path, GRAPH).exists():
        raise ValueError(
            f"{path} is a model folder, whose weights this would overwrite; name another."
        )
    subject = _Subject(model, example_input)
    with uncompiled():
        artifact = _checked_trace(subject)
    save_lattice_artifact(path, artifact.graph, artifact.weights)
    return artifact


def _checked_trace(subject: "_Subject") -> LatticeArtifact:
    expected = subject(subject.inputs)
    mx.eval(expected)  # Lazy constants that the model closes over now become plain arrays.
    small = _probes.thinned(subject.inputs)
    other = _probes.altered(small)
    artifact = _stable_trace(subject, small, other)
    with tempfile.TemporaryDirectory() as scratch:
        save_lattice_artifact(scratch, artifact.graph, artifact.weights)
        program = load_lattice_program(scratch)
    _compare(program, subject.inputs, expected, "the example")
    _compare(program, other, subject(other), "a second cloud")
    _require_no_history(subject, expected)
    return artifact


def _require_no_history(subject: "_Subject", expected: dict[str, Any]) -> None:
    """A strided tensor remembers the finer rows that it came from; an artifact does not."""
    for name, x in subject.given.items():
        if (
            isinstance(x, mx.array)
            or layout_of(x).ancestor is None
            or layout_of(x).geometry.is_padded
        ):
            continue
        inputs = _probes.copied(subject.inputs) | {name: x.replace(feats=mx.array(x.feats))}
        results = subject.outputs(inputs)
        if any(_mismatch(want, results[key], 0) for key, want in expected.items()):
            raise ValueError(
                f"cannot export: the model's result depends on the finer coordinates that example "
                f"input {name!r} was downsampled from, which an artifact does not receive. Make "
                "them an input and pass it as the transposed layer's coordinates, or set "
                "expand=True to generate rows."
            )


class _Subject:
    """A model with its example, as a function from named inputs to named outputs."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        if not callable(model):
            raise ValueError(f"model is a {type(model).__name__}; pass a module or a function.")
        self.model = model
        self._by_keyword = isinstance(example, Mapping)
        if not self._by_keyword:
            values = example if type(example) in (list, tuple) else [example]
            example = dict(zip(_parameter_names(model, len(values)), values, strict=True))
        self._boxes = {name: each for name, each in example.items() if _unboxed(each) is not each}
        natives = {name: _unboxed(each) for name, each in example.items()}
        for name, value in natives.items():
            _check_input(name, value)
        self.given = natives
        self.inputs = _probes.copied(natives)
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, mx.array] = {}
        for prefix, root in _modules_of(model).items():
            for name, module in root.named_modules():
                self.modules[f"{prefix}.{name}".strip(".")] = module
            for name, array in dict(tree_flatten(root.parameters())).items():
                self.parameters[f"{prefix}.{name}".strip(".")] = array
        for name, module in self.modules.items():
            if module.training and "running_mean" in module:
                raise ValueError(
                    f"cannot export: {name or 'the model'} ({type(module).__name__}) is in "
                    "training mode, where batch_norm uses each batch's own statistics. "
                    "Call model.eval() first."
                )

    def __call__(self, inputs: Inputs) -> dict[str, Any]:
        return self.outputs(_probes.copied(inputs))  # The model may write to its arguments.

    def outputs(self, inputs: Inputs) -> dict[str, Any]:
        inputs = inputs | {k: box.with_native(inputs[k]) for k, box in self._boxes.items()}
        result = self.model(**inputs) if self._by_keyword else self.model(*inputs.values())
        result = _unboxed(result)
        if isinstance(result, SparseTensor) or not isinstance(result, Mapping | list | tuple):
            result = {"output": result}
        elif not isinstance(result, Mapping):
            result = {f"output{index}": each for index, each in enumerate(result)}
        result = {str(name): _unboxed(each) for name, each in result.items()}
        if not result or not all(isinstance(v, SparseTensor | mx.array) for v in result.values()):
            found = ", ".join(type(each).__name__ for each in result.values()) or "nothing"
            raise ValueError(
                f"cannot export: the model must return tensors or arrays, not {found}."
            )
        return result


def _unboxed(value: Any) -> Any:
    """What a tensor of `mlx_lattice.compat` holds. That package sits above this one."""
    return getattr(value, "_payload", value)


def _modules_of(model: Callable[..., Any]) -> dict[str, nn.Module]:
    """The module that ``model`` is or wraps, or else those that a function refers to."""
    inner = inspect.unwrap(model)
    owner = getattr(inner, "__self__", inner)
    if isinstance(owner, nn.Module):
        return {"": owner}
    if not inspect.isfunction(inner):
        return {}
    variables = inspect.getclosurevars(inner)
    named = {**variables.globals, **variables.nonlocals}
    return {name: value for name, value in named.items() if isinstance(value, nn.Module)}


def _parameter_names(model: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(model).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if len(names) >= count:
        return names[:count]
    return ["x"] if count == 1 else [f"input{index}" for index in range(count)]


def _check_input(name: str, value: Any) -> None:
    if not isinstance(value, SparseTensor | mx.array):
        raise ValueError(
            f"example input {name!r} is a {type(value).__name__}; pass a SparseTensor or mx.array."
        )
    try:
        element_of(value.dtype)
    except InexpressibleError as error:
        raise ValueError(f"cannot export: example input {name!r} is {error}; cast it.") from None
    if isinstance(value, mx.array):
        has_rows = bool(value.ndim and value.size)
    elif value.ndim != 3:
        raise ValueError(
            f"cannot export: {name!r} has {value.ndim} spatial axes; artifacts have 3."
        )
    else:
        has_rows = bool(value.active_rows.item())
    if not has_rows:
        raise ValueError(f"example input {name!r} has no rows; a trace needs at least one.")


def _trace(subject: _Subject, inputs: Inputs, *, infer_batch_size: bool) -> LatticeArtifact:
    recording = Recording(subject.parameters)
    inputs = _probes.copied(inputs)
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


def _place(subject: _Subject, error: Exception) -> str:
    """The innermost module that was running when ``error`` was raised."""
    names = {id(module): name for name, module in subject.modules.items() if name}
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    for module in reversed(running):
        if id(module) in names:
            return f", reached at {names[id(module)]} ({type(module).__name__})"
    return ""


def _stable_trace(subject: _Subject, first: Inputs, second: Inputs) -> LatticeArtifact:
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


def _compare(program: LatticeProgram, inputs: Inputs, expected: dict[str, Any], label: str) -> None:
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


def _mismatch(want: Any, got: Any, allowed_share: float) -> str | None:
    tolerance = _TOLERANCES.get(want.dtype, 0)
    if tolerance and mx.default_device() == mx.gpu:
        tolerance = max(tolerance, _GPU_TOLERANCE)
    if isinstance(want, SparseTensor):
        (want_coords, want), (got_coords, got) = _active_part(want), _active_part(got)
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


def _active_part(x: SparseTensor) -> tuple[np.ndarray, np.ndarray]:
    count = layout_of(x).geometry.size
    coords = np.asarray(x.physical_coords)[:count]
    order = np.lexsort(coords.T)  # Row order is not part of the format.
    return coords[order], np.asarray(x.feats)[order]
