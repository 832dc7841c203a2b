"""Coordinates, relations and the tensors that carry features on them."""

from mlx_lattice.core.coords import (
    CoordinateManager,
    CoordinateMapKey,
    PointVoxelMap,
    SparseAlignment,
    SparseQuantization,
    build_point_voxel_map,
    build_sparse_alignment,
    interpolate_point_features,
)
from mlx_lattice.core.field import TensorField
from mlx_lattice.core.quantized import (
    QuantizedWeight,
    QuantizedWeightLayout,
    dequantize_weight,
    quantize_weight,
)
from mlx_lattice.core.relations import KernelSpec
from mlx_lattice.core.tensor import SparseTensor, SparseTensorComponents
from mlx_lattice.core.types import Triple, triple

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "KernelSpec",
    "PointVoxelMap",
    "QuantizedWeight",
    "QuantizedWeightLayout",
    "SparseAlignment",
    "SparseQuantization",
    "SparseTensor",
    "SparseTensorComponents",
    "TensorField",
    "Triple",
    "build_point_voxel_map",
    "build_sparse_alignment",
    "dequantize_weight",
    "interpolate_point_features",
    "quantize_weight",
    "triple",
]
