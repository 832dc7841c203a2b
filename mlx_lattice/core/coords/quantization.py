"""Maps between points and voxels."""

from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.mlx_internals import follows_argument
from mlx_lattice.core.coords._records import CountedRows
from mlx_lattice.engine.checks import (
    check_vector,
    checked_rows,
    read_count,
    require_array,
    require_choice,
    require_float,
    require_instance,
    validate_coords,
)
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import Snapshot
from mlx_lattice.engine.points import (
    FloatPerAxis,
    Located,
    Points,
    check_points,
    containing_rows,
    corner_rows,
    corners,
    floats_per_axis,
    frozen_points,
    interpolated,
    locate,
)

__all__ = [
    "PointVoxelMap",
    "SparseQuantization",
    "build_point_voxel_map",
    "interpolate_point_features",
    "sparse_quantize",
]

Interpolation = Literal["linear", "nearest"]
_CORNERS = 8


class _KeepsSegments:
    """A record that remembers the segments made from its arrays, until those are written to."""

    def _kept(self, key: Any, arrays: tuple[mx.array, ...], build: Any) -> Any:
        known_key, taken, value = vars(self).get("_segments", (None, None, None))
        if taken is None or known_key != key or not taken.is_of(*arrays):
            value = build()
            if backend.settle(arrays):
                vars(self)["_segments"] = (key, Snapshot(*arrays), value)
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_segments"}


@dataclass(frozen=True, eq=False)
class SparseQuantization(CountedRows, _KeepsSegments):
    """The voxels of ``P`` points, as `sparse_quantize` returns them.

    The voxels come in the order in which they first occur, and their arrays are padded with zeros
    to ``P`` rows.

    Args:
        coords: ``(P, 4)`` int32 coordinates of the voxels.
        active_rows: ``(1,)`` int32, the number of voxels.
        inverse_rows: ``(P,)`` int32, the voxel of each point, or −1 for a point that is padding.
        counts: ``(P,)`` int32, the number of points in each voxel.
    """

    inverse_rows: mx.array
    counts: mx.array

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_coords(self.coords)
        if self.coords.dtype != mx.int32:
            raise ValueError(f"coords must be int32, got {self.coords.dtype}.")
        check_vector(self.inverse_rows, None, "inverse_rows")
        check_vector(self.counts, self.capacity, "counts")


@dataclass(frozen=True, eq=False)
class PointVoxelMap(_KeepsSegments):
    """The voxels from which each of ``P`` points reads its features, and their weights.

    A map from `build_point_voxel_map` remembers the points and voxels that it was built for, and
    `devoxelize` refuses to use it with others.

    Args:
        rows: ``(P, 8)`` int32 rows of the voxels, with −1 in unused slots.
        weights: ``(P, 8)`` float32 weights of those rows.
    """

    rows: mx.array
    weights: mx.array
    _built_for: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, dtype in (("rows", mx.int32), ("weights", mx.float32)):
            part = getattr(self, name)
            require_array(part, name)
            if part.shape != (*self.rows.shape[:1], _CORNERS) or part.dtype != dtype:
                raise ValueError(
                    f"{name} must have shape (P, 8), one row a point, and dtype {dtype}; "
                    f"got {part.shape} and {part.dtype}."
                )

    @property
    def point_count(self) -> int:
        """The number of points, ``P``."""
        return self.rows.shape[0]

    def _point_segments(self, n_rows: int, n_active: int) -> backend.Segments:
        def build() -> backend.Segments:
            rows = checked_rows(self.rows, n_active, "point_voxel_map.rows", absent=True)
            width = 1 if self._built_for.get("interpolation") == "nearest" else _CORNERS
            cells = self._built_for.get("cells")
            places = None if cells is None else backend.RowIndex(cells)
            weights = self.weights[:, :width]
            return backend.segments_from_table(rows[:, :width], n_rows, weights, places)

        return self._kept((n_rows, n_active), (self.rows, self.weights), build)


def voxels_of(
    quantization: SparseQuantization, *, padded: bool
) -> tuple[Geometry, backend.Segments]:
    """The voxels, exact in size unless ``padded``, and the points of each."""

    def build() -> tuple[Geometry, backend.Segments]:
        voxels = Geometry.of_coords(quantization.coords, quantization.active_rows)
        size = voxels.most_active
        keys = checked_rows(quantization.inverse_rows, size, "inverse_rows", absent=True)
        if not padded and voxels.size is not None:
            voxels = Geometry.of_coords(quantization.coords[:size])
        return voxels, backend.segments_from_keys(keys, voxels.capacity)

    return quantization._kept(
        padded, (quantization.coords, quantization.active_rows, quantization.inverse_rows), build
    )


def require_built_for(point_voxel_map: PointVoxelMap, **arguments: Any) -> None:
    """Refuse arguments that differ from those that built the map."""
    for name, given in arguments.items():
        if name in point_voxel_map._built_for and _differ(given, point_voxel_map._built_for[name]):
            known = point_voxel_map._built_for[name]
            values = "" if hasattr(known, "shape") else f": {given!r} against {known!r}"
            raise ValueError(
                f"point_voxel_map was built for other geometry, as {name} differs{values}; "
                f"build a new map, or leave point_voxel_map out."
            )


def _differ(given: Any, known: Any) -> bool:
    """Compare plain values or arrays. What is traced cannot be compared, and is trusted."""
    if given is None or known is None or not backend.settle(given, known):
        return False
    if not hasattr(known, "shape"):
        return given != known
    if isinstance(given, mx.array) and isinstance(known, mx.array) and Snapshot(known).is_of(given):
        return False
    return not np.array_equal(given, known, equal_nan=True)


def active_part(geometry: Geometry) -> mx.array:
    return geometry.rows[: geometry.size] if geometry.is_padded else geometry.rows


def sparse_quantize(
    points: Points,
    voxel_size: FloatPerAxis = 1.0,
    *,
    batch_indices: Points | None = None,
    origin: FloatPerAxis = 0.0,
    active_rows: mx.array | None = None,
) -> SparseQuantization:
    """Find the voxel ``floor((point − origin) / voxel_size)`` of each point.

    Args:
        points: ``(P, 3)`` positions, from MLX or NumPy. They are float32, or float64 for survey
            coordinates.
        voxel_size: The size of a voxel in the points' units, as one number or one for each axis.
        batch_indices: ``(P,)`` int32, the batch item of each point. By default all are in item 0.
        origin: The position of the lowest corner of voxel 0.
        active_rows: ``(1,)`` int32, the number of points that are not padding. None means all.

    Returns:
        The voxels and each point's row among them, for `voxelize_with_quantization`.
    """
    check_points(points, 3)
    cells, _, mask = locate(points, voxel_size, origin, batch_indices, active_rows)
    first_rows, inverse, count = backend.unique_rows(cells, mask)
    offsets, _ = backend.group_by(inverse, cells.shape[0])
    picks = mx.where(mx.arange(cells.shape[0]) < count, first_rows, -1)
    return SparseQuantization(
        backend.gather_rows(cells, picks), count, inverse, offsets[1:] - offsets[:-1]
    )


def point_map(located: Located, voxels: Geometry, interpolation: Interpolation) -> PointVoxelMap:
    require_choice(interpolation, ("linear", "nearest"), "interpolation")
    if voxels.ndim != 3:
        raise ValueError(
            f"points have 3 axes and the voxels have {voxels.ndim}; use a TensorField."
        )
    if interpolation == "linear":
        result = PointVoxelMap(*corner_rows(located, voxels))
        result._built_for["cells"] = located.cells
        return result
    own = containing_rows(located, voxels)[:, None]
    rows = mx.pad(own, [(0, 0), (0, _CORNERS - 1)], constant_values=-1)
    result = PointVoxelMap(rows, (rows >= 0).astype(mx.float32))
    result._built_for["interpolation"] = interpolation
    return result


def build_point_voxel_map(
    points: Points,
    voxel_coords: mx.array,
    voxel_active_rows: mx.array | None,
    voxel_size: FloatPerAxis = 1.0,
    *,
    batch_indices: Points | None = None,
    point_active_rows: mx.array | None = None,
    origin: FloatPerAxis = 0.0,
    interpolation: Interpolation = "linear",
) -> PointVoxelMap:
    """Work out once which voxels each point reads, for many calls of `devoxelize`.

    Linear interpolation weights the eight voxels from the point's own upwards, with x fastest. A
    voxel's value sits at its lowest corner, and an absent voxel counts as 0. Nearest interpolation
    reads the point's own voxel.

    Args:
        points: ``(P, 3)`` positions, from MLX or NumPy. They are float32, or float64 for survey
            coordinates.
        voxel_coords: ``(N, 4)`` unique integer coordinates of the voxels.
        voxel_active_rows: ``(1,)`` int32, how many voxels are not padding. None means all.
        voxel_size: The size of a voxel in the points' units, as one number or one for each axis.
        batch_indices: ``(P,)`` int32, the batch item of each point. By default all are in item 0.
        point_active_rows: ``(1,)`` int32, the number of points that are not padding. None means
            all.
        origin: The position of the lowest corner of voxel 0.
        interpolation: ``"linear"`` or ``"nearest"``.
    """
    check_points(points, 3)
    voxels = Geometry.of_coords(voxel_coords, voxel_active_rows, "voxel_coords")
    located = locate(points, voxel_size, origin, batch_indices, point_active_rows)
    result = point_map(located, voxels, interpolation)
    result._built_for.update(
        points=frozen_points(points),
        batch_indices=located.cells[:, 0],
        point_active_rows=read_count(point_active_rows, points.shape[0]),
        voxels=active_part(voxels),
        voxel_size=floats_per_axis(voxel_size, 3, "voxel_size"),
        origin=floats_per_axis(origin, 3, "origin"),
        interpolation=interpolation,
        voxel_rows=(voxels.size, voxels.capacity),
    )
    backend.settle(result.rows, result.weights, result._built_for)
    return result


@interceptable
def interpolate_point_features(
    voxel_feats: mx.array, point_voxel_map: PointVoxelMap, *, normalize: bool = False
) -> mx.array:
    """Give each point the weighted sum of the features of its voxels.

    Args:
        voxel_feats: ``(N, C)`` features of the voxels that the map was built for.
        point_voxel_map: The voxels and weights of ``P`` points, from `build_point_voxel_map`.
        normalize: Divide each point's weights by their sum over the voxels that exist, as
            TorchSparse does, so that absent voxels are left out and do not count as 0.

    Returns:
        A ``(P, C)`` array.
    """
    require_array(voxel_feats, "voxel_feats")
    require_instance(point_voxel_map, PointVoxelMap, "point_voxel_map")
    if voxel_feats.ndim != 2:
        raise ValueError(f"voxel_feats must have shape (N, C), got {voxel_feats.shape}.")
    rows = voxel_feats.shape[0]
    expected = point_voxel_map._built_for.get("voxel_rows", (rows,))
    if rows not in expected:
        raise ValueError(
            f"voxel_feats has {rows} rows, but point_voxel_map was built for {expected[-1]} "
            f"voxels; pass the features of those, or build a new map."
        )
    return read_voxels(voxel_feats, point_voxel_map, rows, normalize)


def read_voxels(
    feats: mx.array, point_voxel_map: PointVoxelMap, n_active: int, normalize: bool
) -> mx.array:
    require_float(feats, "voxel_feats")
    reader = point_voxel_map._point_segments(feats.shape[0], n_active)
    return interpolated(feats, reader, normalize=normalize)


def following(point_voxel_map: PointVoxelMap, points: Points) -> PointVoxelMap:
    """The map, with weights that have their derivative by the ``points`` that it was built for."""
    known = point_voxel_map._built_for
    if known.get("interpolation") != "linear" or not follows_argument(points):
        return point_voxel_map
    count = known["point_active_rows"]
    active_rows = None if count is None else mx.array([count])
    located = locate(points, known["voxel_size"], known["origin"], None, active_rows)
    rows = point_voxel_map.rows
    return PointVoxelMap(rows, mx.where(rows < 0, 0, corners(located)[1]))
