"""Gathering points into voxels."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.compat.arrays import as_array, on_host
from mlx_lattice.compat.hosted import distinct_as_seen, result
from mlx_lattice.engine.checks import check_fits, checked_rows, per_axis, require_sizes
from mlx_lattice.engine.points import floats_per_axis

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Gathers the points inside a range into voxels, keeping both in the order in which they come.

    Args:
        vsize_xyz: The size of a voxel on each axis.
        coors_range_xyz: The lowest corner of the range, followed by its highest.
        num_point_features: The number of columns of a point, whose position comes first.
        max_num_voxels: Voxels after this many are dropped.
        max_num_points_per_voxel: A voxel's points after this many are dropped.
        device: Has no effect.

    Attributes:
        grid_size: The number of cells on each axis, in z, y, x order like the indices.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = None,
    ) -> None:
        self.ndim = ndim = len(vsize_xyz)
        self._size = np.array(
            floats_per_axis(vsize_xyz, ndim, "vsize_xyz", positive=True), np.float32
        )
        corners = np.array(
            floats_per_axis(coors_range_xyz, 2 * ndim, "coors_range_xyz"), np.float32
        )
        self._origin = corners[:ndim]
        spans = (corners[ndim:] - self._origin) / self._size
        # spconv rounds a half up, and NumPy would round it to even.
        cells = np.floor(spans[::-1].astype(np.float64) + 0.5).clip(-1, 2**32).astype(int).tolist()
        name = "The number of cells that coors_range_xyz and vsize_xyz give"
        self.grid_size = list(per_axis(cells, ndim, name=name, minimum=1))
        (self.max_num_voxels,) = per_axis(max_num_voxels, 1, name="max_num_voxels", minimum=0)
        require_sizes(
            1,
            num_point_features=num_point_features,
            max_num_points_per_voxel=max_num_points_per_voxel,
        )
        self.num_point_features = num_point_features
        self.max_num_points_per_voxel = max_num_points_per_voxel

    def __call__(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[mx.array, ...]:
        """Voxelise one cloud.

        Args:
            pc: ``(P, num_point_features)`` points.
            clear_voxels: Has no effect.
            empty_mean: Fill a voxel's unused places with the mean of its points, and not with 0.

        Returns:
            The ``(V, max_num_points_per_voxel, C)`` points of the voxels, their ``(V, D)`` indices
            in z, y, x order, and their ``(V,)`` numbers of points.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[mx.array, ...]:
        """Voxelise one cloud, and say where each point went.

        Args:
            pc: ``(P, num_point_features)`` points.
            clear_voxels: Has no effect.
            empty_mean: Fill a voxel's unused places with the mean of its points, and not with 0.

        Returns:
            The three results of a call, and the ``(P,)`` voxel of each point, or −1.
        """
        points = on_host(pc).astype(np.float32, copy=False)
        if points.ndim != 2 or points.shape[1] != self.num_point_features:
            raise ValueError(
                f"pc must have shape (N, {self.num_point_features}), got {points.shape}."
            )
        cells = np.floor((points[:, : self.ndim] - self._origin) / self._size)[:, ::-1]
        inside = ((cells >= 0) & (cells < self.grid_size)).all(axis=1)
        cells = cells[inside].astype(np.int32)
        owners = np.full(len(points), -1)
        firsts, owners[inside] = distinct_as_seen(cells)
        indices = cells[firsts[: self.max_num_voxels]]
        owners[owners >= len(indices)] = -1
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        counts = np.bincount(owners[order], minlength=len(indices))
        places = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
        room = self.max_num_points_per_voxel
        entries = len(indices) * room * points.shape[1]
        check_fits("The array of voxels", entries, 4, "lower max_num_points_per_voxel")
        voxels = np.zeros((len(indices), room, points.shape[1]), np.float32)
        kept, counts = order[places < room], np.minimum(counts, room)
        voxels[owners[kept], places[places < room]] = points[kept]
        if empty_mean:
            means = voxels.sum(axis=1, keepdims=True) / counts[:, None, None].astype(np.float32)
            voxels = np.where((np.arange(room) < counts[:, None])[..., None], voxels, means)
        return tuple(map(result, (voxels, indices, counts.astype(np.int32), owners)))


def gather_features_by_pc_voxel_id(
    seg_res_features: Any, pc_voxel_id: Any, invalid_value: float = 0
) -> mx.array:
    """Give each point the result of its voxel.

    Args:
        seg_res_features: An array with one row for each voxel.
        pc_voxel_id: ``(P,)``, the voxel of each point or −1, from ``generate_voxel_with_id``.
        invalid_value: The result for a point that has no voxel.
    """
    values = as_array(seg_res_features, "seg_res_features")
    rows = checked_rows(
        as_array(pc_voxel_id, "pc_voxel_id"), len(values), "pc_voxel_id", absent=True
    )
    gathered = backend.gather_rows(values[:, None] if values.ndim == 1 else values.flatten(1), rows)
    return backend.mask_rows(gathered, rows >= 0, invalid_value).reshape(
        len(rows), *values.shape[1:]
    )
