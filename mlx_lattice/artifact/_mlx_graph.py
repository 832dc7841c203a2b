"""Reading MLX's lazy graph, to learn what a model did to an array between two of our operations."""

import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_lattice.artifact._builder import InexpressibleError

WILDCARD = 99 / 256
"""A scalar in a template that matches any scalar. Every float type holds it exactly."""

_TRANSPARENT = ("Copy", "StopGradient")
_COMMUTATIVE = ("Add", "Multiply", "Maximum", "Minimum")


@dataclass(eq=False)
class Node:
    """One array of the graph. A leaf has an ``array``, and a ``label`` if it was watched."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype
    inputs: Sequence["Node"] = ()
    arguments: Sequence[Any] = ()
    array: mx.array | None = None
    label: Any = None
    labels: dict[Any, None] = field(default_factory=dict)
    """The watched leaves that it depends on, in order."""


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turn ``mx.compile`` off, since a fused graph cannot be read."""
    calls: list[None] = []

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        calls.append(None)
        return x

    probe(probe(mx.array(0)))
    was_enabled = len(calls) == 1  # MLX has no getter.
    mx.disable_compile()
    try:
        yield
    finally:
        if was_enabled:
            mx.enable_compile()


def graph_of(array: mx.array, watched: Sequence[tuple[Any, mx.array]]) -> Node:
    """The operations that lead to ``array``. ``watched`` labels evaluated arrays."""
    records: list[dict[str, Any]] = []
    try:
        mx.export_function(records.append, lambda: [array, *(each for _, each in watched)])
    except (ValueError, RuntimeError) as error:
        primitive = re.search(r"primitive (\w+)", str(error))
        return _opaque(primitive[1] if primitive else str(error), array, watched)
    sections = {record["type"]: record for record in records}
    root, *watched_names = (name for name, *_ in sections["outputs"]["outputs"])
    labels = {name: label for name, (label, _) in zip(watched_names, watched, strict=True)}
    leaves = dict(sections["constants"]["constants"])
    nodes: dict[str, Node] = {}

    def node(name: str) -> Node:
        if name not in nodes:
            leaf, label = leaves[name], labels.get(name)
            depends = {} if label is None else {label: None}
            nodes[name] = Node("", leaf.shape, leaf.dtype, array=leaf, label=label, labels=depends)
        return nodes[name]

    for record in (record for record in records if record["type"] == "primitive"):
        inputs = [node(name) for name, *_ in record["inputs"]]
        depends = {label: None for each in inputs for label in each.labels}
        for name, shape, dtype in record["outputs"]:
            is_no_op = record["name"] == "AsType" and inputs[0].dtype == dtype
            nodes[name] = (
                inputs[0]
                if is_no_op or record["name"] in _TRANSPARENT
                else Node(record["name"], shape, dtype, inputs, record["arguments"], labels=depends)
            )
    return node(root)


def _opaque(name: str, array: mx.array, watched: Sequence[tuple[Any, mx.array]]) -> Node:
    """A graph that MLX cannot list, as one node. Its drawing still shows what it depends on."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, array, **{f"leaf{i}": each for i, (_, each) in enumerate(watched)})
    used = re.findall(r'"leaf(\d+)" ->', drawing.getvalue())
    return Node(name, array.shape, array.dtype, labels={watched[int(i)][0]: None for i in used})


def unbroadcast(node: Node) -> Node:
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
    "Sqrt": lambda node, a: mx.rsqrt(a) if node.arguments[0] else mx.sqrt(a),
    "AsType": lambda node, a: a.astype(node.dtype),
    "Transpose": lambda node, a: a.transpose(node.arguments[0]),
    **dict.fromkeys(("Broadcast", "Full"), lambda node, a: mx.broadcast_to(a, node.shape)),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), lambda node, a: a.reshape(node.shape)),
}


def folded(node: Node) -> mx.array:
    """The value of a node that the caller knows to be constant."""
    if node.array is not None:
        return node.array
    if node.name not in _FOLDS:
        raise InexpressibleError(f"the MLX operation {node.name} on a constant")
    return _FOLDS[node.name](node, *map(folded, node.inputs))


@functools.lru_cache(maxsize=256)
def _template(
    function: Callable[..., mx.array], channels: int, dtype: mx.Dtype, count: int, device: str
) -> Node:
    """``device`` only keys the cache: MLX builds some functions differently on each."""
    holes = [mx.zeros((2, channels), dtype), *(mx.zeros(channels, dtype) for _ in range(count))]
    mx.eval(holes)
    return graph_of(function(*holes), list(enumerate(holes)))


def match(node: Node, function: Callable[..., mx.array], vectors: int) -> dict[Any, Any] | None:
    """Whether the matrix ``node`` is ``function(x, *vectors)``, as MLX builds that.

    Returns:
        The node that stands for each argument, by position, and under ``WILDCARD`` its scalar.
    """
    device = str(mx.default_device())
    return _unify(node, _template(function, node.shape[1], node.dtype, vectors, device), {})


def _unify(node: Node, template: Node, bound: dict[Any, Any]) -> dict[Any, Any] | None:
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
        found = _unify_scalars(node.arguments, template.arguments, bound)
        for pair in zip(inputs, template.inputs, strict=True):
            found = None if found is None else _unify(*pair, found)
        if found is not None:
            return found
    return None


def _unify_scalars(
    values: Sequence[Any], template: Sequence[Any], bound: dict[Any, Any]
) -> dict[Any, Any] | None:
    for value, wanted in zip(values, template, strict=True):
        if isinstance(wanted, float) and wanted == WILDCARD:
            bound = bound | {WILDCARD: value}
        elif value != wanted:
            return None
    return bound
