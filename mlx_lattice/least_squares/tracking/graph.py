"""The record of how a value was computed from parameters.

The first axis of every value lists its rows: factors, or the blocks of a state table.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import call_in, take, widest
from mlx_lattice.least_squares.errors import TracingError, mixes_factors
from mlx_lattice.least_squares.pickling import Pickled


@dataclass(frozen=True, eq=False, repr=False)
class Node(Pickled):
    value: mx.array
    inputs: tuple["Node", ...]

    @property
    def rows(self) -> int:
        return self.value.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.value.shape[1:])


@dataclass(frozen=True, eq=False, repr=False)
class Leaf(Node):
    """A parameter, with the value that it had when it was read."""

    parameter: Any


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    """Rows of the input, chosen by non-negative indices of any shape."""

    indices: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """``function(*inputs)``, of which row ``i`` may depend only on row ``i`` of each input."""

    function: Callable[..., mx.array]
    name: str
    known_rowwise: bool


class Cat(Node):
    """The rows of the inputs, one after another."""


def index(node: Node, indices: np.ndarray) -> Index:
    """Record ``node.value[indices]``."""
    if indices.size and not -node.rows <= indices.min() <= indices.max() < node.rows:
        place = np.flatnonzero((indices < -node.rows) | (indices >= node.rows))[0]
        raise TracingError(
            f"Index {indices.flat[place]}, at position {place}, is out of range for a tracked "
            f"value with {node.rows} rows."
        )
    indices = indices.astype(np.int64)
    indices[indices < 0] += node.rows
    return Index(take(node.value, indices), (node,), indices)


def apply(
    function: Callable[..., mx.array], inputs: Sequence[Node], name: str, *, elementwise: bool
) -> Map:
    """Record ``function(*inputs)``. An input with a single row is shared by all factors.

    Args:
        function: Takes the inputs' values.
        inputs: The tracked arguments.
        name: What to call the function in messages.
        elementwise: The function is one of ours, which can mix rows only by broadcasting.
    """
    rows = next((node.rows for node in inputs if node.rows != 1), 1)
    if any(node.rows not in (1, rows) for node in inputs):
        counts = " and ".join(str(node.rows) for node in inputs)
        raise TracingError(
            f"{name} got tracked values with {counts} rows, so it would mix factors. Index each "
            "to one row per factor first."
        )
    nodes, value = _evaluate(function, inputs, rows)
    if rows == 1 and value.ndim and value.shape[0] != 1:
        rows = value.shape[0]
        nodes, value = _evaluate(function, inputs, rows)
    if value.shape[:1] != (rows,):
        raise mixes_factors(name, f"it turns {rows} rows into shape {value.shape}")
    rowwise = elementwise and all(node.value.ndim == value.ndim for node in nodes)
    return Map(value, nodes, function, name, rowwise)


def _evaluate(
    function: Callable[..., mx.array], inputs: Sequence[Node], rows: int
) -> tuple[tuple[Node, ...], mx.array]:
    nodes = tuple(n if n.rows == rows else index(n, np.zeros(rows, int)) for n in inputs)
    return nodes, call_in(dtype_among(nodes), lambda: function(*(node.value for node in nodes)))


def dtype_among(nodes: Sequence[Node]) -> mx.Dtype:
    """The dtype in which to compute on these nodes."""
    return widest(*(node.value.dtype for node in nodes))


def outputs_first(root: Node) -> list[Node]:
    """Every node that ``root`` depends on, each before its inputs."""
    order: list[Node] = []
    seen = {root}
    path = [(root, iter(root.inputs))]
    while path:
        node, remaining = path[-1]
        child = next((child for child in remaining if child not in seen), None)
        if child is None:
            order.append(node)
            path.pop()
        else:
            seen.add(child)
            path.append((child, iter(child.inputs)))
    return order[::-1]
