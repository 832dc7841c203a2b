"""``spconv.utils``: voxelising NumPy arrays, which travel in the tensors of ``cumm.tensorview``."""

from typing import Any

import numpy as np
import torch

from mlx_lattice.torch.spconv.utils import PointToVoxel

__all__ = ["Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "Point2VoxelCPU4d"]


class Tensor:
    """A NumPy array, as ``cumm.tensorview`` wraps it."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.shape = values, list(values.shape)

    def numpy(self) -> np.ndarray:
        return self._values.copy()

    def numpy_view(self) -> np.ndarray:
        return self._values


from_numpy = Tensor


class Point2VoxelCPU(PointToVoxel):
    """`PointToVoxel` for the tensors of ``cumm.tensorview``."""

    def _voxels(self, points: Any, *, empty_mean: bool) -> tuple[Tensor, ...]:
        parts = self(torch.tensor(points.numpy()), empty_mean=empty_mean)
        return tuple(Tensor(np.asarray(part)) for part in parts)

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """The points of each voxel, the voxels' indices, and their numbers of points."""
        return self._voxels(points, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> Any:
        """`point_to_voxel`, with a voxel's unused places filled with the mean of its points."""
        return self._voxels(points, empty_mean=True)


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU3d = Point2VoxelCPU4d = Point2VoxelCPU
