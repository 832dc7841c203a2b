"""Functions of coordinates alone: sets, Morton order, occupancy, joins and maps to points."""

from mlx_lattice.core.coords.alignment import (
    SparseAlignment,
    build_sparse_alignment as build_sparse_alignment,
)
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
    build_point_voxel_map as build_point_voxel_map,
    interpolate_point_features as interpolate_point_features,
    sparse_quantize as sparse_quantize,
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

__all__ = [
    "CoordinateOrdering",
    "CoordinateSet",
    "OccupancyExpansion",
    "PointVoxelMap",
    "SparseAlignment",
    "SparseOccupancy",
    "SparseQuantization",
    "child_coords_from_indices",
    "contains_coords",
    "downsample_coords",
    "intersection_coords",
    "inverse_map",
    "lookup_coords",
    "morton_codes",
    "morton_order",
    "morton_sort_coords",
    "occupancy_downsample",
    "occupancy_expand",
    "serialization_codes",
    "serialize",
    "union_coords",
]
