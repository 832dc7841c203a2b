"""Point-cloud files: LAS, LAZ, PLY, PCD, E57, PTX, binary sweeps, NumPy arrays and text."""

from mlx_lattice.io.cloud import PointCloud
from mlx_lattice.io.finding import find_point_files
from mlx_lattice.io.predictions import check_predictions, write_predictions
from mlx_lattice.io.reading import iter_points, read_labels, read_points
from mlx_lattice.io.units import METRES_PER_UNIT
from mlx_lattice.io.writing import write_points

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
