"""Expressing plain MLX operations, such as an ``mlx.nn`` head or arithmetic on ``.feats``."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_lattice.artifact.export.builder import InexpressibleError, Value, element_of
from mlx_lattice.artifact.export.patterns import WILDCARD, folded, match, unbroadcast
from mlx_lattice.artifact.export.recording import Recording, is_traced
from mlx_lattice.artifact.format.syntax import TensorType
from mlx_lattice.backend.mlx_internals import GraphNode
from mlx_lattice.core import QuantizedWeight

# MLX builds each of these from several primitives, so they are matched whole.
_ACTIVATIONS: list[tuple[Callable[[mx.array], mx.array], str, dict[str, Any]]] = [
    (nn.relu, "relu", {}),
    (nn.silu, "silu", {}),
    (mx.sigmoid, "sigmoid", {}),
    (mx.tanh, "tanh", {}),
    (nn.softplus, "softplus", {}),
    (nn.gelu, "gelu", {}),
    (nn.gelu_approx, "gelu", {"approximate": "tanh"}),
    (nn.gelu_fast_approx, "gelu", {"approximate": "fast"}),
    (lambda x: nn.leaky_relu(x, WILDCARD), "leaky_relu", {}),
]
_NORMS: list[tuple[Callable[..., mx.array], str, int]] = [
    (lambda x, scale, bias: mx.fast.layer_norm(x, scale, bias, WILDCARD), "layer_norm", 2),
    (lambda x, scale: mx.fast.layer_norm(x, scale, None, WILDCARD), "layer_norm", 1),
    (lambda x: mx.fast.layer_norm(x, None, None, WILDCARD), "layer_norm", 0),
    (lambda x, scale: mx.fast.rms_norm(x, scale, WILDCARD), "rms_norm", 1),
    (lambda x: mx.fast.rms_norm(x, None, WILDCARD), "rms_norm", 0),
]
_BINARY = {
    "Add": "add",
    "Subtract": "sub",
    "Multiply": "mul",
    "Maximum": "maximum",
    "Minimum": "minimum",
}
_SPELLINGS = {
    "ArgReduce": "argmax or argmin",
    "AsType": "astype",
    "Gather": "take, or indexing by an array",
    "Reduce": "sum, mean, max or the like",
    "Scan": "cumsum or the like",
    "Select": "where",
}


class RawOps:
    """Turns nodes of MLX's graph into values of a recording."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._values: dict[GraphNode, Value] = {}

    def value(self, node: GraphNode) -> Value:
        """The value that equals ``node``, which must come from the model's input."""
        if isinstance(node.label, Value):
            return node.label
        if not is_traced(node):
            raise InexpressibleError(
                f"an array of shape {node.shape} that cannot be traced to the input (it is a "
                "constant, or it was evaluated or went through NumPy; artifacts hold constants "
                "only as weights)"
            )
        if node not in self._values:
            found = self._express(node) if len(node.shape) == 2 else None
            if found is None:
                for operand in filter(is_traced, node.inputs):
                    self.value(unbroadcast(operand))  # An earlier fault is the one to name.
                spelling = _SPELLINGS.get(node.name, node.name.lower())
                raise InexpressibleError(f"the MLX operation {node.name} ({spelling})")
            self._values[node] = found
        return self._values[node]

    def _express(self, node: GraphNode) -> Value | None:
        recording = self._recording
        if not mx.issubdtype(node.dtype, mx.floating):
            return None
        if found := self._activation(node) or self._norm(node):
            return found
        source, scale, shift = _affine_chain(node)
        if source is not node:
            return recording.affine(self.value(source), scale, shift)
        if node.name in ("Exp", "Round"):
            return recording.rowwise(
                "elementwise", self.value(node.inputs[0]), kind=node.name.lower()
            )
        if node.name == "Softmax":
            return recording.rowwise("softmax", self.value(node.inputs[0]), axis=-1)
        if node.name in ("Matmul", "AddMM", "QuantizedMatmul", "Slice"):
            return self._linear(node)
        if node.name == "Squeeze":
            return self._embedding(node)
        return self._combination(node)

    def _activation(self, node: GraphNode) -> Value | None:
        for function, kind, options in _ACTIVATIONS:
            found = match(node, function, 0)
            # MLX's leaky ReLU is max(slope * x, x), which is the format's only up to slope 1.
            if found and 0 <= (alpha := found.get(WILDCARD, 0.01)) <= 1:
                return self._recording.activation(
                    self.value(found[0]), kind, alpha=alpha, **options
                )
        return None

    def _norm(self, node: GraphNode) -> Value | None:
        for function, name, count in _NORMS:
            found = match(node, function, count)
            if found and all(found[i].shape == node.shape[1:] for i in range(1, count + 1)):
                families = ("channel", "bias") if name == "layer_norm" else ("channel",)
                weights = [
                    self._recording.vector(found.get(index), family, node.shape[1])
                    for index, family in enumerate(families, start=1)
                ]
                source = self.value(found[0])
                return self._recording.rowwise(name, source, *weights, eps=found[WILDCARD])
        return None

    def _linear(self, node: GraphNode) -> Value | None:
        recording, (x, *others) = self._recording, node.inputs
        if any(map(is_traced, others)) or len(x.shape) != 2:
            return None
        if node.name == "Slice":
            rows, columns = map(slice, *(node.arguments[k] for k in ("start", "stop", "strides")))
            if range(x.shape[0])[rows] != range(x.shape[0]):
                return None
            return recording.linear(
                self.value(x), "select", mx.eye(x.shape[1], dtype=x.dtype)[columns]
            )
        if node.name == "QuantizedMatmul":
            group_size, bits = node.arguments["group_size"], node.arguments["bits"]
            if len(others) != 3 or not node.arguments["transpose"] or bits not in (4, 8):
                return None
            words, scales, biases = (folded(part)[None] for part in others)
            sizes = (group_size, bits, x.shape[1], node.shape[1])
            packed = QuantizedWeight(words, scales, biases, *sizes, (1, 1, 1), "linear")
            return recording.linear(self.value(x), recording.key(others[0]), packed)
        bias = None
        if node.name == "AddMM":
            vector = unbroadcast(others[1])
            if node.arguments != {"alpha": 1, "beta": 1} or vector.shape != node.shape[1:]:
                return None
            bias = recording.vector(vector, "bias", node.shape[1])
        return recording.linear(self.value(x), recording.key(others[0]), folded(others[0]).T, bias)

    def _embedding(self, node: GraphNode) -> Value | None:
        (gather,) = node.inputs
        if gather.name != "Gather" or len(gather.inputs) != 2:
            return None
        table, indices = gather.inputs
        takes_rows = list(gather.arguments["axes"]) == [0] and table.shape[1:] == node.shape[1:]
        if is_traced(table) or not takes_rows or indices.shape != node.shape[:1]:
            return None
        builder = self._recording.builder
        weight = builder.weight(self._recording.key(table), "embedding", folded(table))
        type_ = TensorType((None, node.shape[1]), element_of(node.dtype))
        return builder.add("embedding_lookup", [self.value(indices), weight], type_)[0]

    def _combination(self, node: GraphNode) -> Value | None:
        if not all(is_traced(each) and each.name != "Broadcast" for each in node.inputs):
            return None
        combine = self._recording.combine
        if node.name in _BINARY:
            lhs, rhs = map(self.value, node.inputs)
            return combine("sparse.binary", lhs, rhs, node.shape[1], op=_BINARY[node.name])
        if node.name != "Concatenate" or node.arguments["axis"] != 1:
            return None
        result, channels = self.value(node.inputs[0]), node.inputs[0].shape[1]
        for part in node.inputs[1:]:
            channels += part.shape[1]
            result = combine("sparse.cat", result, self.value(part), channels)
        return result


def _affine_chain(node: GraphNode) -> tuple[GraphNode, Any, Any]:
    """``source, scale, shift`` such that ``node`` is ``source * scale + shift`` by channel."""
    if node.name == "Negative":
        source, scale, shift = _affine_chain(node.inputs[0])
        return source, -scale, -shift
    if node.name not in ("Add", "Subtract", "Multiply", "Divide"):
        return node, 1.0, 0.0
    constant_first = is_traced(node.inputs[1])
    variable, constant = node.inputs[::-1] if constant_first else node.inputs
    constant = unbroadcast(constant)
    is_per_channel = constant.shape[:-1] in ((), (1,))
    if is_traced(constant) or not is_per_channel or (constant_first and node.name == "Divide"):
        return node, 1.0, 0.0
    source, scale, shift = _affine_chain(variable)
    vector = folded(constant).astype(mx.float32).reshape(-1)
    return source, *compose_affine(
        _BINARY.get(node.name, "div"), scale, shift, vector, constant_first
    )


def compose_affine(op: str, scale: Any, shift: Any, by: Any, reflected: bool) -> tuple[Any, Any]:
    """The scale and shift of ``(x * scale + shift) op by``, or with the operands swapped."""
    if op == "add":
        return scale, shift + by
    if op == "sub":
        return (-scale, by - shift) if reflected else (scale, shift - by)
    if op == "mul":
        return scale * by, shift * by
    if op == "div" and not reflected:
        return scale / by, shift / by
    raise InexpressibleError(f"'{op}' of a constant and features")
