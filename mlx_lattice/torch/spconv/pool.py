"""Pooling."""

from mlx_lattice.compat import spconv as compat
from mlx_lattice.torch.layers import Lifted, lift
from mlx_lattice.torch.spconv.modules import SparseModule

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class SparsePool(Lifted, SparseModule):
    """The base of the pooling layers."""


SparseAvgPool1d = lift(compat.SparseAvgPool1d, SparsePool, is_linear=True)
SparseAvgPool2d = lift(compat.SparseAvgPool2d, SparsePool, is_linear=True)
SparseAvgPool3d = lift(compat.SparseAvgPool3d, SparsePool, is_linear=True)
SparseMaxPool1d = lift(compat.SparseMaxPool1d, SparsePool)
SparseMaxPool2d = lift(compat.SparseMaxPool2d, SparsePool)
SparseMaxPool3d = lift(compat.SparseMaxPool3d, SparsePool)
SparseMaxPool4d = lift(compat.SparseMaxPool4d, SparsePool)
SparseGlobalAvgPool = lift(compat.SparseGlobalAvgPool, SparsePool, is_linear=True)
SparseGlobalMaxPool = lift(compat.SparseGlobalMaxPool, SparsePool)
