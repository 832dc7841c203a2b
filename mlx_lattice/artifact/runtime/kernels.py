"""What each operation of the dialect computes.

Features and coordinates that leave a sparse value stay attached to it until someone needs the
array. So ``conv, decompose, batch_norm, with_features`` reaches `ops.fused` as a convolution and
a norm, and the tensor's cached relations survive the trip.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_lattice import backend, ops
from mlx_lattice.artifact.plan import PlanOperation
from mlx_lattice.artifact.runtime.weights import Weight
from mlx_lattice.core import KernelSpec, SparseTensor
from mlx_lattice.core.coords.quantization import point_map
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.checks import first_true, narrow, validate_coords, validate_count
from mlx_lattice.engine.kernel import Family
from mlx_lattice.engine.points import check_points, locate
from mlx_lattice.ops.conv import convolve
from mlx_lattice.ops.feature.activations import activate
from mlx_lattice.ops.feature.dense import project

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Features:
    """The features of a tensor, perhaps not yet computed."""

    tensor: SparseTensor


@dataclass(frozen=True)
class Coords:
    """The physical coordinates of a tensor, not yet multiplied out."""

    tensor: SparseTensor


def plain(value: Any) -> Any:
    """The array that a value stands for; a sparse tensor stays one."""
    if isinstance(value, Features):
        return value.tensor.feats
    if isinstance(value, Coords):
        x = value.tensor
        if x.stride == (1, 1, 1) and x.coords.dtype == mx.int32:
            return x.coords
        return narrow(x.physical_coords, "physical coords", layout_of(x).geometry.size or 0)
    if isinstance(value, Weight):
        if value.bits:
            raise ValueError(f"packed weight {value.key!r} can only feed a convolution or linear.")
        return value.arrays[0]
    return value


def decompose(x: SparseTensor) -> tuple[Any, Any, mx.array]:
    """Coordinates, features and active count."""
    # Sparse operations clear padding, which dense ones must leave alone.
    return Coords(x), x.feats if layout_of(x).geometry.is_padded else Features(x), x.active_rows


def _with_features(x: SparseTensor, features: Any) -> SparseTensor:
    if isinstance(features, Features):
        source = features.tensor
        sizes = {layout_of(each).declared_batch_size for each in (x, source)}
        if source.same_coords(x) and len(sizes) == 1:
            return source
    return ops.replace_feature(x, plain(features))


def _divisible(coords: mx.array, active: mx.array, stride: tuple[int, ...]) -> mx.array:
    validate_count(active)
    is_off = (coords[:, 1:] % mx.array(stride) != 0).any(axis=1)
    wrong = mx.logical_and(is_off, mx.arange(len(coords)) < active)
    row = first_true(wrong)
    if row is not None:
        raise ValueError(
            f"physical coordinates must be exactly divisible by the declared stride {stride}, but "
            f"row {row} is {coords[row].tolist()}. If they are already divided, multiply them by "
            "the stride, or pass a SparseTensor of that stride."
        )
    message = f"physical coordinates must be exactly divisible by the declared stride {stride}."
    return backend.guarded(coords, wrong, message)


def make(
    coords: Any, features: Any, active: Any, *, stride: tuple[int, ...], trusted: bool = False
) -> SparseTensor:
    """``sparse.make``. With ``trusted``, coordinates off the stride are floored."""
    batch_counts, active = None, plain(active)
    if isinstance(coords, Coords) and active is coords.tensor.active_rows:
        if coords.tensor.stride == stride:
            return _with_features(coords.tensor, features)
        batch_counts = coords.tensor.batch_counts
    coords = plain(coords)
    validate_coords(coords)
    if stride != (1, 1, 1):
        if not trusted:
            coords = _divisible(coords, active, stride)
        coords = coords // mx.array((1, *stride), coords.dtype)
    return SparseTensor(
        coords, plain(features), stride, batch_counts=batch_counts, active_rows=active
    )


def _convolution(name: str, attrs: Mapping[str, Any]) -> Kernel:
    window = {key: attrs[key] for key in ("stride", "padding", "dilation") if key in attrs}
    spec = KernelSpec(attrs["kernel_size"], **window)
    family: Family = "forward"
    if "transpose" in name:
        family = "transposed"
    elif "subm" in name:
        family = "submanifold"

    def onto(x: SparseTensor, target: Any, weight: Any, bias: Any = None) -> SparseTensor:
        # Unlike the Python function, the format's transposed convolution always generates rows.
        expand = family == "transposed" and target is None
        return convolve(
            x, weight, bias, spec, family, coordinates=target, expand=expand, eps=attrs.get("eps")
        )

    return onto if name.startswith("target_") else lambda x, *weights: onto(x, None, *weights)


def _on_features(sparse: Kernel, dense: Kernel) -> Kernel:
    def kernel(x: Any, *weights: Any, **attrs: Any) -> Any:
        if isinstance(x, Features):
            return Features(sparse(x.tensor, *weights, **attrs))
        return dense(plain(x), *weights, **attrs)

    return kernel


def _batch_norm(
    x: SparseTensor, scale: mx.array, bias: mx.array, mean: mx.array, var: mx.array, eps: float
) -> SparseTensor:
    return ops.batch_norm(x, weight=scale, bias=bias, mean=mean, var=var, eps=eps)


def _pool(x: SparseTensor, *, padding: Any = 0, **attrs: Any) -> SparseTensor:
    # The format's padding moves a window of any size.
    return ops.pool3d(x, shift=padding, **attrs)


def _global_pool(x: SparseTensor, *, mode: Any, batch_size: int) -> mx.array:
    return ops.global_pool(x, mode=mode, batch_size=x.batch_size if batch_size < 0 else batch_size)


def _single_precision(points: mx.array) -> mx.array:
    return points.astype(mx.float32) if points.dtype == mx.float16 else points


def _voxelize(
    points: mx.array, features: mx.array, batches: mx.array, active: mx.array, **attrs: Any
) -> SparseTensor:
    points = _single_precision(points)
    return ops.voxelize(points, features, batch_indices=batches, active_rows=active, **attrs)


def _devoxelize(
    points: mx.array, voxels: SparseTensor, batches: mx.array, active: mx.array, **attrs: Any
) -> mx.array:
    points, interpolation = _single_precision(points), attrs["interpolation"]
    check_points(points, 3)
    # The format's nearest voxel is floor(u + 0.5), where ops.devoxelize reads floor(u).
    shift = 0.5 if interpolation == "nearest" else 0.0
    located = locate(points, attrs["voxel_size"], attrs["origin"], batches, active, shift=shift)
    reader = point_map(located, layout_of(voxels).geometry, interpolation)
    return ops.devoxelize(points, voxels, point_voxel_map=reader)


def _embedding_lookup(indices: mx.array, table: mx.array) -> mx.array:
    if indices.ndim != 1 or not mx.issubdtype(indices.dtype, mx.integer):
        raise ValueError(
            f"indices must be an int32 vector; got {indices.dtype} of shape {indices.shape}."
        )
    entries = table.shape[0]
    wrong = (indices < 0) | (indices.astype(mx.int64) >= entries)
    row = first_true(wrong)
    if row is not None:
        raise ValueError(
            f"index {indices[row].item()} at row {row} is out of range for an embedding of "
            f"{entries} entries."
        )
    rows = mx.where(wrong, -1, indices.astype(mx.int32))
    message = f"An index is out of range for an embedding of {entries} entries."
    return backend.gather_rows(table, backend.guarded(rows, wrong, message))


def _elementwise(x: mx.array, *, kind: str) -> mx.array:
    return (mx.exp if kind == "exp" else mx.round)(x.astype(mx.float32))


def _softmax(x: mx.array, *, axis: int) -> mx.array:
    return mx.softmax(x.astype(mx.float32), axis=axis)


def _on_arrays(function: Kernel) -> Kernel:
    return lambda *operands, **attrs: function(*map(plain, operands), **attrs)


_KERNELS: dict[str, Kernel] = {
    "sparse.make": make,
    "sparse.decompose": decompose,
    "sparse.with_features": _with_features,
    "sparse.reindex": ops.reindex_sparse,
    "sparse.binary": ops.sparse_binary_op,
    "sparse.cat": ops.sparse_cat_aligned,
    "pool3d": _pool,
    "pool_transpose3d": ops.pool_transpose3d,
    "trilinear_upsample3d": ops.trilinear_upsample3d,
    "global_pool": _global_pool,
    "voxelize": _on_arrays(_voxelize),
    "devoxelize": _on_arrays(_devoxelize),
    "linear": _on_features(project, project),
    "activation": _on_features(activate, ops.activation),
    "batch_norm": _on_features(_batch_norm, ops.batch_norm_features),
    "layer_norm": _on_arrays(ops.layer_norm_features),
    "rms_norm": _on_arrays(ops.rms_norm_features),
    "embedding_lookup": _on_arrays(_embedding_lookup),
    "elementwise": _on_arrays(_elementwise),
    "softmax": _on_arrays(_softmax),
}


def kernel_for(op: PlanOperation) -> Kernel:
    """A function of the operands, with the attributes bound."""
    name = op.definition.name
    if op.definition.is_convolution:
        return _convolution(name, op.attrs)
    kernel = _KERNELS[name]
    attrs = {key: value for key, value in op.attrs.items() if key != "coord_order"}
    return lambda *operands, **options: kernel(*operands, **attrs, **options)
