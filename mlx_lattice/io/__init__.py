"""Point-cloud files: LAS, LAZ, PLY, PCD, KITTI and nuScenes sweeps, NumPy arrays and text."""

from mlx_lattice.io.cloud import PointCloud
from mlx_lattice.io.files import iter_points, read_labels, read_points, write_points
from mlx_lattice.io.finding import find_point_files
from mlx_lattice.io.predictions import check_predictions, write_predictions
from mlx_lattice.io.units import METRES_PER_UNIT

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
