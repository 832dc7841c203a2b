"""Sparse convolution for MLX."""

from mlx_lattice import artifact, core, models, nn, ops
from mlx_lattice._util.version import __version__
from mlx_lattice.backend import backend_info
from mlx_lattice.core import (
    QuantizedWeight,
    SparseTensor,
    SparseTensorComponents,
    TensorField,
    dequantize_weight,
    quantize_weight,
)
from mlx_lattice.ops import fused

__all__ = [
    "QuantizedWeight",
    "SparseTensor",
    "SparseTensorComponents",
    "TensorField",
    "__version__",
    "artifact",
    "backend_info",
    "core",
    "dequantize_weight",
    "fused",
    "models",
    "nn",
    "ops",
    "quantize_weight",
]
