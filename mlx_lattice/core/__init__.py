"""The types: sparse tensors, tensor fields, packed weights, coordinate managers and relations.

In the shapes of this library, ``N`` counts a tensor's rows, which are its voxels, ``C`` its
channels, ``D`` its spatial axes and ``B`` its batch items. ``P`` counts points, and ``K`` the taps
of a kernel, which are its offsets.
"""

from mlx_lattice.core import migration as migration, pickling as pickling
from mlx_lattice.core.coords import (
    CoordinateManager,
    CoordinateMapKey,
    CoordinateOrdering,
    CoordinateSet,
    OccupancyExpansion,
    PointVoxelMap,
    SparseAlignment,
    SparseOccupancy,
    SparseQuantization,
    build_point_voxel_map,
    build_sparse_alignment,
    child_coords_from_indices,
    interpolate_point_features,
    occupancy_downsample,
    occupancy_expand,
)
from mlx_lattice.core.field import TensorField
from mlx_lattice.core.quantized import (
    QuantizedWeight,
    QuantizedWeightLayout,
    dequantize_weight,
    quantize_weight,
)
from mlx_lattice.core.relations import KernelRelation, KernelSpec, NeighborRelation
from mlx_lattice.core.tensor import SparseTensor, SparseTensorComponents
from mlx_lattice.core.types import Triple, triple

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateOrdering",
    "CoordinateSet",
    "KernelRelation",
    "KernelSpec",
    "NeighborRelation",
    "OccupancyExpansion",
    "PointVoxelMap",
    "QuantizedWeight",
    "QuantizedWeightLayout",
    "SparseAlignment",
    "SparseOccupancy",
    "SparseQuantization",
    "SparseTensor",
    "SparseTensorComponents",
    "TensorField",
    "Triple",
    "build_point_voxel_map",
    "build_sparse_alignment",
    "child_coords_from_indices",
    "dequantize_weight",
    "interpolate_point_features",
    "occupancy_downsample",
    "occupancy_expand",
    "quantize_weight",
    "triple",
]
