"""The graph that a trace builds, and which of its values each array and tensor stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.artifact.export.builder import GraphBuilder, InexpressibleError, Value, element_of
from mlx_lattice.artifact.export.patterns import folded
from mlx_lattice.artifact.format import dialect
from mlx_lattice.artifact.format.syntax import SparseType, TensorType
from mlx_lattice.artifact.runtime.arguments import component_names
from mlx_lattice.backend.mlx_internals import GraphNode, graph_of, snapshot
from mlx_lattice.core import QuantizedWeight, SparseTensor
from mlx_lattice.core.tensor import layout_of

COORDS_TYPE = TensorType((None, 4), "i32")
COUNT_TYPE = TensorType((1,), "i32")

_ACTIVATION_DEFAULTS: dict[str, Any] = {
    "approximate": "none",
    "alpha": 0.01,
    "beta": 1.0,
    "threshold": 20.0,
}


def is_count(array: mx.array) -> bool:
    """Whether ``array`` has the form of an active count."""
    return array.shape == (1,) and array.dtype == mx.int32


def channels_of(value: Value) -> int:
    """The width of a matrix."""
    shape = value.type.shape if isinstance(value.type, TensorType) else ()
    if len(shape) != 2 or shape[1] is None:
        raise InexpressibleError(f"an operation on {value.type} (it must be a matrix)")
    return shape[1]


def is_traced(node: GraphNode) -> bool:
    """Whether ``node`` depends on the model's input."""
    return any(isinstance(label, Value) for label in node.labels)


def _rows_key(x: SparseTensor) -> tuple[Any, ...]:
    return id(x.coords), x.stride, layout_of(x).geometry.size


class Recording:
    """A graph under construction.

    Args:
        parameters: The model's evaluated parameters by name, which become the storage keys.
    """

    def __init__(self, parameters: Mapping[str, mx.array]) -> None:
        self.builder = GraphBuilder()
        self._watched: list[tuple[Any, mx.array]] = []
        self._supports: dict[tuple[Any, ...], tuple[Value, mx.array]] = {}
        self._rows_of: dict[Value, Value] = {}
        """For a matrix, a sparse value that has its rows. For a sparse value, the first such."""
        self._owners: dict[Value, Value] = {}
        for name, array in parameters.items():
            self.watch(array, name)

    def watch(self, array: mx.array, label: Value | str) -> None:
        """Recognise ``array`` from now on, wherever it is a leaf of MLX's graph."""
        mx.eval(array)
        self._watched.append((label, snapshot(array)))

    def graph(self, array: mx.array) -> GraphNode:
        """How ``array`` was computed from the watched ones."""
        return graph_of(array, self._watched)

    def array_input(self, name: str, array: mx.array) -> None:
        shape = (1,) if is_count(array) else (None, *array.shape[1:])
        type_ = TensorType(shape, element_of(array.dtype))
        self.watch(array, self.builder.argument(name, type_))

    def sparse_input(self, name: str, x: SparseTensor) -> None:
        types = (COORDS_TYPE, TensorType((None, x.channels), element_of(x.dtype)), COUNT_TYPE)
        ports = zip(component_names(name), types, dialect.SPARSE_ROLES, strict=True)
        self.define(x, self.make([self.builder.argument(*port) for port in ports], x.stride))

    def make(self, components: Sequence[Value], stride: Sequence[int]) -> Value:
        return self.sparse_op(
            "sparse.make", components, components[1], stride=stride, coord_order="batch_x_y_z"
        )

    def define(self, x: SparseTensor, value: Value) -> None:
        """Note that ``x`` is the sparse ``value``."""
        coords, features, active = self._decompose(value, x.channels)
        if self.support(x) is None:
            self._supports[_rows_key(x)] = (value, x.coords)  # Holding coords reserves its id.
            self.watch(x.active_rows, active)
            if x.stride == (1, 1, 1):
                self.watch(x.coords, coords)
        self._rows_of[value] = self._supports[_rows_key(x)][0]
        self.watch(x.feats, features)

    def support(self, x: SparseTensor) -> Value | None:
        """The first sparse value with the rows of ``x``."""
        return self._supports.get(_rows_key(x), (None,))[0]

    def support_of_rows(self, matrix: Value) -> Value | None:
        """The first sparse value with the rows of ``matrix``."""
        return self._rows_of.get(self._rows_of.get(matrix, matrix))

    def _decompose(self, sparse: Value, channels: int) -> list[Value]:
        features = TensorType((None, channels), sparse.type.element)
        parts = self.builder.add("sparse.decompose", [sparse], COORDS_TYPE, features, COUNT_TYPE)
        self._rows_of[parts[1]] = self._owners[parts[1]] = sparse
        return parts

    def with_features(self, support: Value, features: Value) -> Value:
        """The sparse value that has ``features`` on the rows of ``support``."""
        if self.support_of_rows(features) is support:
            if features in self._owners:
                return self._owners[features]
            support = self._rows_of[features]
        return self.sparse_op("sparse.with_features", [support, features], features)

    def sparse_op(self, name: str, operands: Sequence[Value], like: Value, **attrs: Any) -> Value:
        """Add an operation whose result is sparse, with the dtype of ``like``."""
        return self.builder.add(name, operands, SparseType(like.type.element), **attrs)[0]

    def rowwise(
        self, name: str, x: Value, *weights: Value, channels: int | None = None, **attrs: Any
    ) -> Value:
        """Add an operation on a matrix that keeps its rows."""
        type_ = TensorType((None, channels or channels_of(x)), x.type.element)
        if type_.element == "i32":
            raise InexpressibleError(f"{name} of an integer array")
        (result,) = self.builder.add(name, [x, *weights], type_, **attrs)
        if x in self._rows_of:
            self._rows_of[result] = self._rows_of[x]
        return result

    def combine(self, name: str, lhs: Value, rhs: Value, channels: int, **attrs: Any) -> Value:
        """Apply a two-tensor sparse operation to two matrices with the rows of one support."""
        support = self.support_of_rows(lhs)
        if support is None or support is not self.support_of_rows(rhs):
            raise InexpressibleError(
                f"'{attrs.get('op', 'concatenate')}' of two arrays that are not the features of "
                "one set of coordinates"
            )
        operands = [self.with_features(support, each) for each in (lhs, rhs)]
        result = self.sparse_op(name, operands, lhs, join="inner", lhs_fill=0, rhs_fill=0, **attrs)
        self._rows_of[result] = support
        return self._decompose(result, channels)[1]

    def activation(self, x: Value, kind: str, **options: Any) -> Value:
        return self.rowwise("activation", x, kind=kind, **_ACTIVATION_DEFAULTS | options)

    def affine(self, x: Value, scale: Any, shift: Any) -> Value:
        """``x * scale + shift`` by channel, as a batch norm whose ``var + eps`` is exactly 1."""
        eps, ones = 2.0**-10, mx.ones(channels_of(x))
        weights = [
            self.builder.weight(f"affine.{name}", "bias" if name == "bias" else "channel", ones * v)
            for name, v in {"weight": scale, "bias": shift, "mean": 0, "var": 1 - eps}.items()
        ]
        return self.rowwise("batch_norm", x, *weights, eps=eps)

    def linear(self, x: Value, key: str, weight: Any, bias: Value | None = None) -> Value:
        channels = weight.out_channels if isinstance(weight, QuantizedWeight) else weight.shape[0]
        stored = self.builder.weight(key, "linear", weight)
        return self.rowwise("linear", x, stored, *filter(None, [bias]), channels=channels)

    def vector(self, node: GraphNode | None, family: str, channels: int) -> Value:
        """A ``channel`` or ``bias`` weight; without ``node``, the one that has no effect."""
        if node is not None:
            return self.builder.weight(self.key(node), family, folded(node))
        if family == "bias":
            return self.builder.weight(f"zeros{channels}", family, mx.zeros(channels))
        return self.builder.weight(f"ones{channels}", family, mx.ones(channels))

    @staticmethod
    def key(node: GraphNode) -> str:
        """The storage key of a weight: the name of the parameter that it comes from."""
        if is_traced(node):
            raise InexpressibleError("a weight that is computed from the input")
        return next(iter(node.labels), "constant")
