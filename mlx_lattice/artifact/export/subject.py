"""The model that is being exported, with its example input."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_lattice.artifact.export import probes
from mlx_lattice.artifact.export.builder import InexpressibleError, element_of
from mlx_lattice.artifact.export.probes import Inputs
from mlx_lattice.core import SparseTensor
from mlx_lattice.engine.replay import modules_of


class Subject:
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
        self.inputs = probes.copied(natives)
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, mx.array] = {}
        for prefix, root in modules_of(model).items():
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
        return self.outputs(probes.copied(inputs))  # The model may write to its arguments.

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
    return getattr(value, "payload", value)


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
