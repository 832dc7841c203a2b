"""Recording each of our operations, as a model calls it, in the format's terms."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.artifact.export.builder import InexpressibleError, Value
from mlx_lattice.artifact.export.canonical import cube_weight, enclosing_cube, storable
from mlx_lattice.artifact.export.raw_ops import RawOps, compose_affine
from mlx_lattice.artifact.export.recording import COUNT_TYPE, Recording, is_traced
from mlx_lattice.artifact.format.syntax import TensorType
from mlx_lattice.backend.mlx_internals import GraphNode
from mlx_lattice.core import KernelSpec, QuantizedWeight, SparseTensor
from mlx_lattice.core.tensor import layout_of, wrap
from mlx_lattice.core.types import triple
from mlx_lattice.engine.kernel import window_of
from mlx_lattice.engine.points import floats_per_axis
from mlx_lattice.ops.fusion import resolved

# These only repackage arrays, which are looked up when they are used.
_REPACKAGING: dict[str, Callable[..., bool]] = {
    "with_feats": lambda **_: True,
    "cast_features": lambda x, dtype: x.dtype == dtype,
    "sparse_from_coordinates": lambda duplicate_reduction, capacity, **_: (
        duplicate_reduction == "none" and capacity is None
    ),
}
_BATCH_STATISTICS = "batch_norm by the batch's own statistics (track running ones; call eval())"
_PUBLIC_NAMES = {
    "cast_features": "astype",
    "group_norm": "group_norm or instance_norm",
    "normalize_batch": _BATCH_STATISTICS,
    "random_dropout": "dropout in training mode (call the model's eval())",
}


def _window(spec: KernelSpec) -> dict[str, Any]:
    return {key: getattr(spec, key) for key in ("stride", "padding", "dilation")} | {
        "kernel_size": spec.size
    }


def _tiles_space(cube: KernelSpec, places: Any) -> bool:
    """Whether each window is exactly its output's cell, so that ``expand`` adds no row."""
    window = window_of(cube)
    return len(places) == cube.volume and window.fills_cell and not any(window.start)


class Tracer:
    """The hook of `engine.hooks`. Its method ``_on_NAME`` records the operation ``NAME``.

    Args:
        recording: Where the graph goes.
        infer_batch_size: Whether a ``batch_size`` that equals the tensor's own is taken to follow
            the input, rather than to be a constant of the model.
    """

    def __init__(self, recording: Recording, *, infer_batch_size: bool) -> None:
        self._recording = recording
        self._raw = RawOps(recording)
        self._infer_batch_size = infer_batch_size
        self._nodes: dict[int, GraphNode] = {}
        self._added_inputs: dict[str, Value] = {}

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        if name in _REPACKAGING and _REPACKAGING[name](**call.arguments):
            return function(*args, **kwargs)
        if call.arguments.pop("capacity", None) is not None:
            raise InexpressibleError(f"{name} with a capacity")
        record = getattr(self, f"_on_{name}", None)
        if record is None:
            raise InexpressibleError(_PUBLIC_NAMES.get(name, name))
        self._nodes.clear()
        call.arguments.update({key: self._inspected(v) for key, v in call.arguments.items()})
        result = resolved(function(*call.args, **call.kwargs))
        value = record(result, **call.arguments)
        if value.type.kind == "sparse":
            self._recording.define(result, value)
        else:
            self._recording.watch(
                result.feats if isinstance(result, SparseTensor) else result, value
            )
        return result

    def output(self, result: SparseTensor | mx.array) -> Value:
        """The value of something that the model returned."""
        result = self._inspected(result)
        return self._sparse(result) if isinstance(result, SparseTensor) else self._dense(result)

    def _inspected(self, argument: Any) -> Any:
        """Read the history of each array in ``argument``, and return what to compute on.

        Evaluating an array erases its history, and that of the arrays before it, which the model
        may use again. So the result of plain MLX operations is replaced by noise.
        """
        if isinstance(argument, SparseTensor):
            return wrap(layout_of(argument), self._inspected(argument.feats))
        if isinstance(argument, QuantizedWeight):
            self._nodes[id(argument)] = self._recording.graph(argument.weight)
        elif isinstance(argument, mx.array):
            node = self._recording.graph(argument)
            if is_traced(node) and node.label is None:
                argument = mx.random.uniform(shape=node.shape, key=mx.random.key(0)).astype(
                    node.dtype
                )
            self._nodes[id(argument)] = node
        elif type(argument) in (list, tuple):
            return [self._inspected(each) for each in argument]
        return argument

    def _dense(self, x: Any) -> Value:
        array = x.feats if isinstance(x, SparseTensor) else x
        if not isinstance(array, mx.array):
            raise InexpressibleError(f"an operand of type {type(array).__name__}")
        return self._raw.value(self._nodes[id(array)])

    def _sparse(self, x: SparseTensor) -> Value:
        recording = self._recording
        if (support := recording.support(x)) is not None:
            return recording.with_features(support, self._dense(x))
        coords = recording.graph(x.coords).label
        if not isinstance(coords, Value) or x.stride != (1, 1, 1):
            raise InexpressibleError(
                "a SparseTensor whose coordinates were computed, restrided or stored by the model"
            )
        active = recording.graph(x.active_rows).label
        if not isinstance(active, Value):
            active = self._added_input(coords, "active_rows")
        value = recording.make([coords, self._dense(x), active], x.stride)
        recording.define(wrap(layout_of(x), mx.zeros(x.shape, x.dtype)), value)
        return value

    def _target(self, result: SparseTensor) -> Value:
        support = self._recording.support(result)
        if support is None:
            raise InexpressibleError(
                "target coordinates that are stored, grown or cropped by the model"
            )
        return support

    def _added_input(self, owner: Value, role: str) -> Value:
        """The format has no constants, so what the model left to a default becomes an input."""
        name, builder = f"{owner.hint}_{role}", self._recording.builder
        if not builder.is_argument(owner):
            raise InexpressibleError(f"a default {role} (make it an input of the model)")
        if name not in self._added_inputs:
            type_ = COUNT_TYPE if role == "active_rows" else TensorType((None,), "i32")
            self._added_inputs[name] = builder.argument(name, type_)
        return self._added_inputs[name]

    def _key(self, weight: Any) -> str:
        return self._recording.key(self._nodes[id(weight)])

    def _bias(self, bias: mx.array | None, dtype: mx.Dtype) -> list[Value]:
        if bias is None:
            return []
        return [self._recording.builder.weight(self._key(bias), "bias", bias.astype(dtype))]

    def _vector(self, vector: mx.array | None, family: str, channels: int) -> Value:
        if vector is None:
            return self._recording.vector(None, family, channels)
        return self._recording.builder.weight(self._key(vector), family, vector)

    def _on_convolve(
        self, result: Any, x: Any, weight: Any, bias: Any, spec: Any, family: str, **options: Any
    ) -> Value:
        goes_up = family in ("transposed", "generative")
        cube, places = enclosing_cube(spec, transposed=goes_up)
        if family == "submanifold" and cube.is_centered_submanifold:
            name, has_target = "subm_conv3d", False
        else:
            name = "conv_transpose3d" if goes_up else "conv3d"
            may_return = family == "transposed" and not options["expand"]
            has_target = options["coordinates"] is not None or family == "submanifold"
            has_target |= may_return and self._recording.support(result) is not None
        if not has_target and options["expand"] and not goes_up and not _tiles_space(cube, places):
            raise InexpressibleError("a forward convolution with expand=True")
        if not has_target and goes_up and len(places) < cube.volume:
            raise InexpressibleError("a generative convolution whose region is not a cube")
        if family == "generative" and not has_target and not any(cube.padding):
            name = f"generative_{name}" if set(cube.dilation) == {1} else name
        name = "target_" * has_target + "normalized_" * (options["eps"] is not None) + name

        canonical = storable(cube_weight(weight, spec, options["groups"], cube, places), x.dtype)
        operands = [self._sparse(x), *([self._target(result)] if has_target else [])]
        stored = self._recording.builder.weight(self._key(weight), "conv3d", canonical)
        operands += [stored, *self._bias(bias, x.dtype)]
        attrs = _window(cube) | {"eps": options["eps"], "accumulation": "canonical_f32"}
        return self._recording.sparse_op(name, operands, operands[0], **attrs)

    def _on_pool_window(
        self, result: Any, x: Any, mode: str, spec: Any, family: str, target: Any, expand: bool
    ) -> Value:
        source, add = self._sparse(x), self._recording.sparse_op
        targets = [] if target is None else [self._target(result)]
        spec, places = enclosing_cube(spec, transposed=family == "transposed")
        if len(places) < spec.volume:
            raise InexpressibleError("pooling whose region is not a cube")
        if family == "transposed":
            # Where windows do not overlap, every mode copies its one input.
            if mode != "avg" and not window_of(spec, transposed=True).is_disjoint:
                raise InexpressibleError(f"pool_transpose with mode={mode!r}")
            return add("pool_transpose3d", [source, *targets], source, **_window(spec))
        grows = expand and not targets and not _tiles_space(spec, places)
        if grows or targets not in ([], [self._recording.support(x)]):
            raise InexpressibleError("pooling with expand=True or onto other coordinates")
        pooled = add("pool3d", [source], source, mode=mode, **_window(spec))
        return add("sparse.reindex", [pooled, *targets], source, fill=0) if targets else pooled

    def _on_linear_upsample_nd(self, result: Any, x: Any, target: Any, stride: Any) -> Value:
        operands = [self._sparse(x), *([] if target is None else [self._target(result)])]
        stride = triple(stride, name="stride")
        return self._recording.sparse_op(
            "trilinear_upsample3d", operands, operands[0], stride=stride
        )

    def _on_global_pool(self, result: Any, x: Any, mode: str, batch_size: int | None) -> Value:
        if batch_size is None or (self._infer_batch_size and batch_size == x.batch_size):
            batch_size = -1
        source = self._sparse(x)
        type_ = TensorType((None, x.channels), source.type.element)
        add = self._recording.builder.add
        return add("global_pool", [source], type_, mode=mode, batch_size=batch_size)[0]

    def _joined(self, name: str, tensors: Sequence[SparseTensor], **attrs: Any) -> Value:
        if len({x.dtype for x in tensors}) > 1:
            raise InexpressibleError(f"{name} of tensors with different dtypes")
        result, *others = map(self._sparse, tensors)
        for other in others:
            result = self._recording.sparse_op(name, [result, other], result, **attrs)
        return result

    def _on_combine(self, result: Any, lhs: Any, rhs: Any, **attrs: Any) -> Value:
        return self._joined("sparse.binary", [lhs, rhs], **attrs)

    def _on_union(self, result: Any, tensors: Any) -> Value:
        return self._joined(
            "sparse.binary", tensors, op="add", join="outer", lhs_fill=0, rhs_fill=0
        )

    def _on_sparse_cat_aligned(self, result: Any, lhs: Any, rhs: Any, join: str) -> Value:
        return self._joined("sparse.cat", [lhs, rhs], join=join)

    def _on_cat(self, result: Any, tensors: Any, join: str) -> Value:
        return self._joined("sparse.cat", tensors, join=join)

    def _on_reindex_sparse(self, result: Any, input: Any, target: Any, fill: float) -> Value:
        operands = [self._sparse(input), self._sparse(target)]
        return self._recording.sparse_op("sparse.reindex", operands, operands[0], fill=fill)

    def _on_scalar_binary_op(self, result: Any, lhs: Any, rhs: Any, op: str) -> Value:
        reflected = isinstance(rhs, SparseTensor)
        x, scalar = (rhs, lhs) if reflected else (lhs, rhs)
        if isinstance(scalar, mx.array):
            self._key(scalar)  # Refuses one that comes from the input.
        affine = compose_affine(op, 1.0, 0.0, mx.array(scalar, mx.float32), reflected)
        return self._recording.affine(self._dense(x), *affine)

    def _on_project(self, result: Any, x: Any, weight: Any, bias: Any) -> Value:
        stored, biases = storable(weight, x.dtype), self._bias(bias, x.dtype)
        return self._recording.linear(self._dense(x), self._key(weight), stored, *biases)

    def _on_activation(self, result: Any, x: Any, kind: str, **options: Any) -> Value:
        return self._recording.activation(self._dense(x), kind, **options)

    def _on_activate(self, result: Any, x: Any, kind: str, options: Any) -> Value:
        return self._on_activation(result, x, kind, **options)

    def _norm(self, name: str, x: Any, eps: float, **vectors: Any) -> Value:
        weights = [
            self._vector(vector, "bias" if role == "bias" else "channel", x.shape[1])
            for role, vector in vectors.items()
        ]
        return self._recording.rowwise(name, self._dense(x), *weights, eps=eps)

    def _on_batch_norm(self, result: Any, **arguments: Any) -> Value:
        if arguments["mean"] is None or arguments["var"] is None:
            raise InexpressibleError(_BATCH_STATISTICS)
        return self._norm("batch_norm", **arguments)

    def _on_layer_norm(self, result: Any, **arguments: Any) -> Value:
        return self._norm("layer_norm", **arguments)

    def _on_rms_norm(self, result: Any, **arguments: Any) -> Value:
        return self._norm("rms_norm", **arguments)

    _on_batch_norm_features = _on_batch_norm
    _on_layer_norm_features = _on_layer_norm
    _on_rms_norm_features = _on_rms_norm

    def _points(self, points: Any, batch_indices: Any, active_rows: Any) -> list[Value]:
        value = self._dense(points)
        return [value] + [
            self._added_input(value, role) if given is None else self._dense(given)
            for role, given in {"batch_indices": batch_indices, "active_rows": active_rows}.items()
        ]

    def _on_voxelize(self, result: Any, points: Any, feats: Any, **options: Any) -> Value:
        if options["batch_size"] not in (None, int(result.batch_indices.max()) + 1):
            raise InexpressibleError("voxelize with a batch_size that adds empty items")
        first, *others = self._points(points, options["batch_indices"], options["active_rows"])
        features = self._dense(feats)
        attrs = _grid(options) | {"stride": result.stride, "reduction": options["reduction"]}
        return self._recording.sparse_op("voxelize", [first, features, *others], features, **attrs)

    def _on_devoxelize(self, result: Any, points: Any, voxels: Any, **options: Any) -> Value:
        if options["point_voxel_map"] is not None:
            raise InexpressibleError("devoxelize with a point_voxel_map")
        if options["normalize"]:
            raise InexpressibleError("devoxelize with normalize=True")
        first, *others = self._points(
            points, options["batch_indices"], options["point_active_rows"]
        )
        attrs = _grid(options)
        attrs["interpolation"] = str(options["interpolation"])
        if options["interpolation"] == "nearest":  # The format rounds where we floor.
            pairs = zip(attrs["origin"], attrs["voxel_size"], strict=True)
            attrs["origin"] = tuple(origin + size / 2 for origin, size in pairs)
        source = self._sparse(voxels)
        type_ = TensorType((None, voxels.channels), source.type.element)
        return self._recording.builder.add("devoxelize", [first, source, *others], type_, **attrs)[
            0
        ]


def added_input_values(names: Sequence[str], inputs: Mapping[str, Any]) -> dict[str, mx.array]:
    """For the inputs among ``names`` that a trace added, the defaults that they replaced."""
    values = {}
    for owner, array in inputs.items():
        values[f"{owner}_batch_indices"] = mx.zeros(array.shape[0], mx.int32)
        values[f"{owner}_active_rows"] = mx.array([array.shape[0]])
    return {name: values[name] for name in names if name in values and name not in inputs}


def _grid(options: dict[str, Any]) -> dict[str, Any]:
    return {key: floats_per_axis(options[key], 3, key) for key in ("voxel_size", "origin")}
