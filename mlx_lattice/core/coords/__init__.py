"""Coordinate sets: their manager, joins, orders, occupancy and maps to points."""

from mlx_lattice.core.coords.alignment import SparseAlignment, build_sparse_alignment
from mlx_lattice.core.coords.manager import CoordinateManager, CoordinateMapKey
from mlx_lattice.core.coords.quantization import (
    PointVoxelMap,
    SparseQuantization,
    build_point_voxel_map,
    interpolate_point_features,
    sparse_quantize,
)
from mlx_lattice.core.coords.validation import validate_coords

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "PointVoxelMap",
    "SparseAlignment",
    "SparseQuantization",
    "build_point_voxel_map",
    "build_sparse_alignment",
    "interpolate_point_features",
    "sparse_quantize",
    "validate_coords",
]
