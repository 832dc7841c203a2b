"""Coordinate sets: their manager, joins, orders, occupancy and maps to points."""

from mlx_lattice.core.coords.alignment import SparseAlignment, build_sparse_alignment
from mlx_lattice.core.coords.builders import (
    build_generative_relation,
    build_kernel_relation,
    build_knn_relation,
    build_radius_relation,
    build_submanifold_kernel_relation,
    build_target_kernel_relation,
    build_target_transposed_implicit_gemm_view,
    build_transposed_kernel_relation,
    kernel_offsets,
)
from mlx_lattice.core.coords.manager import CoordinateManager, CoordinateMapKey
from mlx_lattice.core.coords.occupancy import (
    OccupancyExpansion,
    SparseOccupancy,
    child_coords_from_indices,
    occupancy_downsample,
    occupancy_expand,
)
from mlx_lattice.core.coords.ordering import (
    CoordinateOrdering,
    morton_codes,
    morton_order,
    morton_sort_coords,
    serialization_codes,
    serialize,
)
from mlx_lattice.core.coords.quantization import (
    PointVoxelMap,
    SparseQuantization,
    build_point_voxel_map,
    interpolate_point_features,
    sparse_quantize,
)
from mlx_lattice.core.coords.set_ops import (
    CoordinateSet,
    contains_coords,
    downsample_coords,
    intersection_coords,
    inverse_map,
    lookup_coords,
    union_coords,
)
from mlx_lattice.core.coords.validation import validate_coords

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateOrdering",
    "CoordinateSet",
    "OccupancyExpansion",
    "PointVoxelMap",
    "SparseAlignment",
    "SparseOccupancy",
    "SparseQuantization",
    "build_generative_relation",
    "build_kernel_relation",
    "build_knn_relation",
    "build_point_voxel_map",
    "build_radius_relation",
    "build_sparse_alignment",
    "build_submanifold_kernel_relation",
    "build_target_kernel_relation",
    "build_target_transposed_implicit_gemm_view",
    "build_transposed_kernel_relation",
    "child_coords_from_indices",
    "contains_coords",
    "downsample_coords",
    "interpolate_point_features",
    "intersection_coords",
    "inverse_map",
    "kernel_offsets",
    "lookup_coords",
    "morton_codes",
    "morton_order",
    "morton_sort_coords",
    "occupancy_downsample",
    "occupancy_expand",
    "serialization_codes",
    "serialize",
    "sparse_quantize",
    "union_coords",
    "validate_coords",
]
