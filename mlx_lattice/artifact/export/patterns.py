"""Recognising functions and constants in MLX's lazy graph."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from mlx_lattice.artifact.export.builder import InexpressibleError
from mlx_lattice.backend.mlx_internals import GraphNode, graph_of

WILDCARD = 99 / 256
"""A scalar in a template that matches any scalar. Every float type holds it exactly."""

_COMMUTATIVE = ("Add", "Multiply", "Maximum", "Minimum")


def unbroadcast(node: GraphNode) -> GraphNode:
    """``node`` before it was stretched to another operand's shape."""
    return unbroadcast(node.inputs[0]) if node.name == "Broadcast" else node


_FOLDS: dict[str, Callable[..., mx.array]] = {
    "Add": lambda _, a, b: a + b,
    "Subtract": lambda _, a, b: a - b,
    "Multiply": lambda _, a, b: a * b,
    "Divide": lambda _, a, b: a / b,
    "Negative": lambda _, a: -a,
    "Exp": lambda _, a: mx.exp(a),
    "Sigmoid": lambda _, a: mx.sigmoid(a),
    "Square": lambda _, a: mx.square(a),
    "Sqrt": lambda node, a: mx.rsqrt(a) if node.arguments["reciprocal"] else mx.sqrt(a),
    "AsType": lambda node, a: a.astype(node.dtype),
    "Transpose": lambda node, a: a.transpose(node.arguments["axes"]),
    **dict.fromkeys(("Broadcast", "Full"), lambda node, a: mx.broadcast_to(a, node.shape)),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), lambda node, a: a.reshape(node.shape)),
}


def folded(node: GraphNode) -> mx.array:
    """The value of a node that the caller knows to be constant."""
    if node.array is not None:
        return node.array
    if node.name not in _FOLDS:
        raise InexpressibleError(f"the MLX operation {node.name} on a constant")
    return _FOLDS[node.name](node, *map(folded, node.inputs))


@functools.lru_cache(maxsize=256)
def _template(
    function: Callable[..., mx.array], channels: int, dtype: mx.Dtype, count: int, device: str
) -> GraphNode:
    """``device`` only keys the cache: MLX builds some functions differently on each."""
    holes = [mx.zeros((2, channels), dtype), *(mx.zeros(channels, dtype) for _ in range(count))]
    mx.eval(holes)
    return graph_of(function(*holes), list(enumerate(holes)))


def match(
    node: GraphNode, function: Callable[..., mx.array], vectors: int
) -> dict[Any, Any] | None:
    """Whether the matrix ``node`` is ``function(x, *vectors)``, as MLX builds that.

    Returns:
        The node that stands for each argument, by position, and under ``WILDCARD`` its scalar.
    """
    device = str(mx.default_device())
    return _unify(node, _template(function, node.shape[1], node.dtype, vectors, device), {})


def _unify(node: GraphNode, template: GraphNode, bound: dict[Any, Any]) -> dict[Any, Any] | None:
    if template.name == "Broadcast" or not template.labels:
        node, template = unbroadcast(node), unbroadcast(template)
    if template.label is not None:
        is_consistent = bound.get(template.label, node) is node
        return bound | {template.label: node} if is_consistent else None
    if not template.labels:
        if node.labels or node.shape != () or template.shape != ():
            return None
        return _unify_scalars([folded(node).item()], [folded(template).item()], bound)
    if (node.name, len(node.inputs)) != (template.name, len(template.inputs)):
        return None
    for inputs in [node.inputs] + [node.inputs[::-1]] * (node.name in _COMMUTATIVE):
        found = _unify_scalars(node.arguments.values(), template.arguments.values(), bound)
        for pair in zip(inputs, template.inputs, strict=True):
            found = None if found is None else _unify(*pair, found)
        if found is not None:
            return found
    return None


def _unify_scalars(
    values: Iterable[Any], template: Iterable[Any], bound: dict[Any, Any]
) -> dict[Any, Any] | None:
    for value, wanted in zip(values, template, strict=True):
        if isinstance(wanted, float) and wanted == WILDCARD:
            bound = bound | {WILDCARD: value}
        elif value != wanted:
            return None
    return bound
