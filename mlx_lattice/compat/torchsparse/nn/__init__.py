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
from mlx_lattice.compat.torchsparse.nn import functional, modules, utils
from mlx_lattice.compat.torchsparse.nn.modules import *

__all__ = [
    "Dropout",
    "Identity",
    "LeakyReLU",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ReLU",
    "Sequential",
    "SiLU",
    "functional",
    "utils",
]
__all__ += modules.__all__
