"""Point-cloud files: LAS, LAZ, PLY, PCD, KITTI and nuScenes sweeps, NumPy arrays and text."""

from mlx_lattice.io._cloud import PointCloud
from mlx_lattice.io._files import (
    find_point_files,
    iter_points,
    read_labels,
    read_points,
    write_points,
)
from mlx_lattice.io._predictions import check_predictions, write_predictions
from mlx_lattice.io._units import METRES_PER_UNIT

__all__ = [
    "METRES_PER_UNIT",
    "PointCloud",
    "check_predictions",
    "find_point_files",
    "iter_points",
    "read_labels",
    "read_points",
    "write_points",
    "write_predictions",
]
