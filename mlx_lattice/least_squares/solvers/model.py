"""Calling a user's model, and finding its parameters."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mlx_lattice.least_squares.parameter import Parameter
from mlx_lattice.least_squares.tracking.graph import Leaf, Node, outputs_first

_PLAIN_DATA = frozenset({int, float, str})


def is_model(value: Any) -> bool:
    return callable(value) or callable(getattr(value, "forward", None))


def call(model: Any, input: Any) -> Any:
    """A dict is keyword arguments, a tuple or list is positional ones, and None is none."""
    forward = model if callable(model) else model.forward
    if isinstance(input, Mapping):
        return forward(**input)
    if isinstance(input, tuple | list):
        return forward(*input)
    return forward() if input is None else forward(input)


def held_parameters(model: Any) -> dict[str, Parameter]:
    """The parameters among a model's attributes, containers and sub-models, by their paths."""
    return dict(_walk(model.__self__ if inspect.ismethod(model) else model, "", set()))


def _walk(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Parameter]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    children: list[tuple[Any, Any]] = []
    if isinstance(value, Parameter):
        yield path, value
    elif isinstance(value, Mapping):
        children += value.items()
    elif isinstance(value, list | tuple):
        children += enumerate(value)
    if (not path or is_model(value)) and not isinstance(value, type):
        children += getattr(value, "__dict__", {}).items()
    for key, child in children:
        if type(child) not in _PLAIN_DATA:
            yield from _walk(child, f"{path}.{key}" if path else str(key), seen)


def used_parameters(residual: Node) -> Iterator[Parameter]:
    """The parameters that a residual was computed from."""
    for node in reversed(outputs_first(residual)):
        if isinstance(node, Leaf):
            if node.value is not node.parameter._value and node.parameter.requires_grad:
                raise ValueError(
                    "The residual uses a tracked value from before the latest step. Index and cat "
                    "parameters inside the model's call, not once in advance."
                )
            yield node.parameter
