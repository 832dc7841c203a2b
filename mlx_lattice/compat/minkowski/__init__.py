"""The names of MinkowskiEngine 0.5, on MLX: ``import mlx_lattice.compat.minkowski as ME``."""

from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski import (
    MinkowskiFunctional,
    MinkowskiOps,
    activations,
    convolution,
    enums,
    kernels,
    layers,
    manager,
    modules,
    network,
    normalization,
    points,
    pooling,
    sharing,
    tensors,
    utils,
)
from mlx_lattice.compat.minkowski.activations import *
from mlx_lattice.compat.minkowski.convolution import *
from mlx_lattice.compat.minkowski.enums import *
from mlx_lattice.compat.minkowski.kernels import *
from mlx_lattice.compat.minkowski.layers import *
from mlx_lattice.compat.minkowski.manager import *
from mlx_lattice.compat.minkowski.MinkowskiOps import *
from mlx_lattice.compat.minkowski.modules import BasicBlock, Bottleneck
from mlx_lattice.compat.minkowski.network import *
from mlx_lattice.compat.minkowski.normalization import *
from mlx_lattice.compat.minkowski.points import *
from mlx_lattice.compat.minkowski.pooling import *
from mlx_lattice.compat.minkowski.sharing import *
from mlx_lattice.compat.minkowski.tensors import *
from mlx_lattice.compat.nn import Module, ModuleDict, ModuleList, Sequential

__all__ = [
    "BasicBlock",
    "Bottleneck",
    "MinkowskiFunctional",
    "MinkowskiOps",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Sequential",
    "modules",
    "nn",
    "utils",
]
__all__ += activations.__all__
__all__ += convolution.__all__
__all__ += enums.__all__
__all__ += kernels.__all__
__all__ += layers.__all__
__all__ += manager.__all__
__all__ += MinkowskiOps.__all__
__all__ += network.__all__
__all__ += normalization.__all__
__all__ += points.__all__
__all__ += pooling.__all__
__all__ += sharing.__all__
__all__ += tensors.__all__

__version__ = "0.5.4"
"""The release whose conventions these names follow, for code that checks it."""
