"""spconv 2's names over our engine: ``import mlx_lattice.compat.spconv as spconv``."""

import sys

from mlx_lattice.compat import nn
from mlx_lattice.compat.nn import (
    BatchNorm1d,
    Identity,
    Linear,
    Module,
    ModuleDict,
    ModuleList,
    ReLU,
    Sequential,
)
from mlx_lattice.compat.spconv import conv, functional, modules, pool, tables, utils
from mlx_lattice.compat.spconv._tensor import SparseConvTensor
from mlx_lattice.compat.spconv._windows import ConvAlgo
from mlx_lattice.compat.spconv.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvolution,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from mlx_lattice.compat.spconv.modules import (
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseModule,
    SparseReLU,
    SparseSequential,
    ToDense,
)
from mlx_lattice.compat.spconv.pool import (
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from mlx_lattice.compat.spconv.tables import AddTable, ConcatTable, JoinTable

__all__ = [
    "AddTable",
    "BatchNorm1d",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ReLU",
    "RemoveGrid",
    "Sequential",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "conv",
    "functional",
    "modules",
    "nn",
    "pool",
    "tables",
    "utils",
]

__version__ = "2.3.8"
"""The release whose conventions these names follow, for code that checks it."""

# There, these names live in the subpackage spconv.pytorch.
pytorch = sys.modules[f"{__name__}.pytorch"] = sys.modules[__name__]
for _module in (conv, functional, modules, pool, tables, utils):
    sys.modules[_module.__name__.replace(__name__, f"{__name__}.pytorch")] = _module
