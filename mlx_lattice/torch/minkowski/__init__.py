"""MinkowskiEngine 0.5 for PyTorch. After `mlx_lattice.torch.install`, it has that name."""

from mlx_lattice.compat.minkowski import (
    CoordinateMapKey,
    FieldKey,
    KernelGenerator,
    __version__,
    enums,
    sharing,
)
from mlx_lattice.compat.minkowski.enums import *
from mlx_lattice.compat.minkowski.sharing import *
from mlx_lattice.torch.minkowski import activations, dense, layers, ops, tensors
from mlx_lattice.torch.minkowski.activations import *
from mlx_lattice.torch.minkowski.dense import *
from mlx_lattice.torch.minkowski.layers import *
from mlx_lattice.torch.minkowski.manager import CoordinateManager
from mlx_lattice.torch.minkowski.ops import *
from mlx_lattice.torch.minkowski.tensors import *

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "FieldKey",
    "KernelGenerator",
    "__version__",
    "is_cuda_available",
]
__all__ += activations.__all__
__all__ += dense.__all__
__all__ += enums.__all__
__all__ += layers.__all__
__all__ += ops.__all__
__all__ += sharing.__all__
__all__ += tensors.__all__


def is_cuda_available() -> bool:
    """False, as in a build of MinkowskiEngine for the CPU."""
    return False
