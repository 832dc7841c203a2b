"""TorchSparse's layers."""

from mlx_lattice.compat.nn import (
    Dropout,
    Identity,
    LeakyReLU,
    Linear,
    Module,
    ModuleDict,
    ModuleList,
    ReLU,
    Sequential,
    SiLU,
)
from mlx_lattice.compat.torchsparse.nn import functional, utils
from mlx_lattice.compat.torchsparse.nn._modules import (
    BatchNorm,
    Conv3d,
    GlobalAvgPool,
    GlobalMaxPool,
    GroupNorm,
    SparseCrop,
)

__all__ = [
    "BatchNorm",
    "Conv3d",
    "Dropout",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Identity",
    "LeakyReLU",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ReLU",
    "Sequential",
    "SiLU",
    "SparseCrop",
    "functional",
    "utils",
]
