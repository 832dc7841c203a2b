"""From points to voxels and back. `TensorField` does the same in any dimension."""

from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.coords import quantization as maps
from mlx_lattice.core.coords.manager import CoordinateManager
from mlx_lattice.core.coords.quantization import (
    Interpolation,
    PointVoxelMap,
    SparseQuantization,
    build_point_voxel_map,
    interpolate_point_features,
    sparse_quantize,
)
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import (
    PerAxis,
    read_count,
    require_array,
    require_choice,
    require_float,
    require_instance,
)
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.joins import Merged
from mlx_lattice.engine.layout import layout_for
from mlx_lattice.engine.padding import require_declared
from mlx_lattice.engine.points import (
    FloatPerAxis,
    Points,
    check_points,
    floats_per_axis,
    infer_batch_size,
    interpolated,
    locate,
    locate_batched,
    point_reader,
)

__all__ = [
    "LabelledVoxels",
    "build_point_voxel_map",
    "devoxelize",
    "interpolate",
    "interpolate_point_features",
    "quantize_with_labels",
    "sparse_quantize",
    "voxelize",
    "voxelize_with_quantization",
]

VoxelReduction = Literal["mean", "sum"]


class _DefaultFloat(float):
    """A default that can be told from the same value when a caller passes it."""


class _DefaultText(str):
    """As `_DefaultFloat`."""


_UNIT, _ZERO = _DefaultFloat(1.0), _DefaultFloat(0.0)
_LINEAR: Any = _DefaultText("linear")


def _check_point_feats(feats: mx.array, points: int, reduction: VoxelReduction) -> None:
    require_choice(reduction, ("mean", "sum"), "reduction")
    require_array(feats, "feats")
    if feats.ndim != 2 or feats.shape[0] != points:
        raise ValueError(
            f"points and feats must have matching rows: feats must have shape ({points}, C), "
            f"got {feats.shape}."
        )
    require_float(feats)


def _voxel_tensor(
    voxels: Geometry, feats: mx.array, stride: PerAxis, batch_size: int | None
) -> SparseTensor:
    return wrap(
        layout_for(Identity.of_geometry(CoordinateManager(), voxels, stride), batch_size), feats
    )


@interceptable
def voxelize(
    points: Points,
    feats: mx.array,
    voxel_size: FloatPerAxis = 1.0,
    *,
    batch_indices: Points | None = None,
    origin: FloatPerAxis = 0.0,
    active_rows: mx.array | None = None,
    reduction: VoxelReduction = "mean",
    stride: PerAxis = 1,
    batch_size: int | None = None,
    capacity: int | None = None,
) -> SparseTensor:
    """Turn points into a sparse tensor, by merging the features of the points in each voxel.

    A point's voxel is ``floor((point − origin) / voxel_size)``.

    Args:
        points: ``(P, 3)`` positions, from MLX or NumPy. They are float32, or float64 for survey
            coordinates.
        feats: ``(P, C)`` features of the points.
        voxel_size: The size of a voxel in the points' units, as one number or one for each axis.
        batch_indices: ``(P,)`` int32, the batch item of each point. By default all are in item 0.
        origin: The position of the lowest corner of voxel 0.
        active_rows: ``(1,)`` int32, the number of points that are not padding. None means all.
        reduction: How the features of one voxel merge: ``"mean"`` or ``"sum"``.
        stride: The stride that the result is labelled with. Nothing is divided by it.
        batch_size: The number of batch items. The default is the largest batch index plus one.
        capacity: Pad the result to this many rows, as ``mx.compile`` needs if it traces the input.

    Returns:
        The voxels, in the order in which they first occur, with ``batch_counts`` set and a manager
        of their own.
    """
    check_points(points, 3)
    _check_point_feats(feats, points.shape[0], reduction)
    cells, _, mask = locate(points, voxel_size, origin, batch_indices, active_rows)
    merged = Merged(cells, mask, may_pad=active_rows is not None, capacity=capacity)
    is_single = batch_indices is None and batch_size is None
    batch_size = 1 if is_single else infer_batch_size(merged.geometry, batch_size)
    return _voxel_tensor(merged.geometry, merged.reduce(feats, reduction), stride, batch_size)


@interceptable
def voxelize_with_quantization(
    quantization: SparseQuantization,
    feats: mx.array,
    *,
    active_rows: mx.array | None = None,
    reduction: VoxelReduction = "mean",
    stride: PerAxis = 1,
    template: SparseTensor | None = None,
) -> SparseTensor:
    """Merge point features into voxels that are already known, for many features of one cloud.

    Args:
        quantization: The voxels of the points, from `sparse_quantize`.
        feats: ``(P, C)`` features of the points.
        active_rows: ``(1,)`` int32, the number of points that are not padding. None means all.
        reduction: How the features of one voxel merge: ``"mean"`` or ``"sum"``.
        stride: The stride that the result is labelled with. Nothing is divided by it.
        template: A tensor built on the very arrays ``quantization.coords`` and
            ``quantization.active_rows``. The result then shares its identity, and so has ``P`` rows
            with padding.
    """
    require_instance(quantization, SparseQuantization, "quantization")
    points = quantization.inverse_rows.shape[0]
    _check_point_feats(feats, points, reduction)
    if template is not None and not (
        layout_of(template, "template").identity.coords is quantization.coords
        and template.active_rows is quantization.active_rows
    ):
        raise ValueError(
            "template must be built on quantization.coords and quantization.active_rows, the "
            "very same arrays."
        )
    voxels, segments = maps.voxels_of(quantization, padded=template is not None)
    if voxels.size is None:
        require_declared(template is not None or active_rows is not None)
    if active_rows is not None and read_count(active_rows, points) != points:
        keys = mx.where(mx.arange(points) < active_rows, segments.keys, -1)  # type: ignore[arg-type]
        segments = backend.segments_from_keys(keys, segments.n_out)
    merged = backend.segment_reduce(feats, segments, reduction)
    if template is not None:
        return wrap(layout_of(template), merged)
    return _voxel_tensor(voxels, merged, stride, voxels.cached(infer_batch_size, None))


@interceptable
def devoxelize(
    points: Points,
    voxels: SparseTensor,
    voxel_size: FloatPerAxis = _UNIT,
    *,
    batch_indices: Points | None = None,
    point_active_rows: mx.array | None = None,
    origin: FloatPerAxis = _ZERO,
    interpolation: Interpolation = _LINEAR,
    point_voxel_map: PointVoxelMap | None = None,
    normalize: bool = False,
) -> mx.array:
    """Read the features of voxels at points.

    Linear interpolation weights the eight voxels around a point. A voxel's value sits at its lowest
    corner, and an absent voxel counts as 0. Nearest interpolation reads the point's own voxel.

    Args:
        points: ``(P, 3)`` positions, from MLX or NumPy. They are float32, or float64 for survey
            coordinates.
        voxels: A 3-D sparse tensor with ``C`` channels.
        voxel_size: The size of a cell of ``voxels``, in the points' units. The tensor's stride is
            ignored.
        batch_indices: ``(P,)`` int32, the batch item of each point. By default all are in item 0.
        point_active_rows: ``(1,)`` int32, the number of points that are not padding. None means
            all.
        origin: The position of the lowest corner of voxel 0.
        interpolation: ``"linear"`` or ``"nearest"``.
        point_voxel_map: A map from `build_point_voxel_map`, which saves the search. The optional
            arguments may then be left out, and one that differs from what built the map is an
            error.
        normalize: Divide each point's weights by their sum over the voxels that exist, as
            TorchSparse does, so that absent voxels are left out and do not count as 0.

    Returns:
        A ``(P, C)`` array. Gradients reach the features and the points.
    """
    geometry = layout_of(voxels, "voxels").geometry
    check_points(points, 3)
    if point_voxel_map is not None:
        require_instance(point_voxel_map, PointVoxelMap, "point_voxel_map")
    if point_voxel_map is None:
        located = locate(points, voxel_size, origin, batch_indices, point_active_rows)
        point_voxel_map = maps.point_map(located, geometry, interpolation)
    elif point_voxel_map.point_count != points.shape[0]:
        raise ValueError(
            f"point_voxel_map is for {point_voxel_map.point_count} points, and points has "
            f"{points.shape[0]} rows; build a new map."
        )
    else:
        count = (
            None if point_active_rows is None else read_count(point_active_rows, points.shape[0])
        )
        maps.require_built_for(
            point_voxel_map,
            points=points,
            voxels=maps.active_part(geometry),
            batch_indices=batch_indices,
            point_active_rows=count,
            voxel_size=None
            if voxel_size is _UNIT
            else floats_per_axis(voxel_size, 3, "voxel_size"),
            origin=None if origin is _ZERO else floats_per_axis(origin, 3, "origin"),
            interpolation=None if interpolation is _LINEAR else interpolation,
        )
        point_voxel_map = maps.following(point_voxel_map, points)
    return maps.read_voxels(voxels.feats, point_voxel_map, geometry.most_active, normalize)


@interceptable
def interpolate(x: SparseTensor, queries: Points, *, normalize: bool = False) -> mx.array:
    """Read a sparse tensor at float positions by linear interpolation, in any dimension.

    Args:
        x: A sparse tensor with ``C`` channels. A voxel's value sits at ``coords · stride``, and an
            absent voxel counts as 0.
        queries: ``(Q, 1 + D)`` positions in cells of the finest level, the batch index first.
        normalize: Divide each point's weights by their sum over the voxels that exist, as
            TorchSparse does, so that absent voxels are left out and do not count as 0.

    Returns:
        A ``(Q, C)`` array. Gradients reach the features and the positions.
    """
    layout = layout_of(x)
    require_float(x)
    reader = point_reader(locate_batched(queries, name="queries"), layout, linear=True)
    return interpolated(x.feats, reader, normalize=normalize)


class LabelledVoxels(NamedTuple):
    """The ``N`` voxels of ``P`` labelled points, in the order in which they first occur.

    Attributes:
        coords: ``(N, 1 + D)`` int32 coordinates, the batch index first.
        labels: ``(N,)`` int32, the label of each voxel.
        index: ``(N,)`` int32, the first point of each voxel.
        inverse: ``(P,)`` int32, the voxel of each point.
    """

    coords: mx.array
    labels: mx.array
    index: mx.array  # type: ignore[assignment]
    inverse: mx.array


def quantize_with_labels(
    points: Points,
    labels: Points,
    voxel_size: FloatPerAxis = 1.0,
    *,
    batch_indices: Points | None = None,
    origin: FloatPerAxis = 0.0,
    ignore_label: int = -100,
) -> LabelledVoxels:
    """Find the voxels of labelled points, and give each voxel the label of its points.

    Args:
        points: ``(P, D)`` float32 or float64 positions, from MLX or NumPy.
        labels: ``(P,)`` integers.
        voxel_size: The size of a voxel in the points' units, as one number or one for each axis.
        batch_indices: ``(P,)`` int32, the batch item of each point. By default all are in item 0.
        origin: The position of the lowest corner of voxel 0.
        ignore_label: The label of a voxel whose points disagree.
    """
    check_points(points, points.shape[-1] if getattr(points, "ndim", 0) else 3)
    values = np.asarray(labels)
    is_int32 = values.dtype.kind in "iu" and (values == values.astype(np.int32)).all()
    if values.shape != points.shape[:1] or not is_int32:
        raise ValueError(
            f"labels must be ({points.shape[0]},) integers within int32, one a point; got "
            f"{values.dtype} of shape {values.shape}."
        )
    merged = Merged(locate(points, voxel_size, origin, batch_indices).cells)
    column = mx.array(values.astype(np.int32))[:, None]
    first = merged.reduce(column, "first")
    dissent = (column != backend.gather_rows(first, merged.inverse)).astype(mx.float32)
    agreed = mx.where(merged.reduce(dissent, "max") > 0, ignore_label, first)[:, 0]
    return LabelledVoxels(merged.geometry.exported()[0], agreed, merged.first_rows, merged.inverse)
