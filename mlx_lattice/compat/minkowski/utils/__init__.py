"""Voxelising, batching and initialisation."""

from mlx_lattice.compat.minkowski.utils.collation import (
    SparseCollation,
    batch_sparse_collate,
    batched_coordinates,
    sparse_collate,
)
from mlx_lattice.compat.minkowski.utils.init import kaiming_normal_
from mlx_lattice.compat.minkowski.utils.quantization import (
    quantize,
    quantize_label,
    sparse_quantize,
    unique_coordinate_map,
)

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "kaiming_normal_",
    "quantize",
    "quantize_label",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]
