"""The part of ``torch.nn`` that sparse networks use, with PyTorch's arguments and keys.

Each dense layer takes an array, or a sparse tensor of any of the three libraries.
"""

from mlx_lattice.compat.nn import activations, containers, functional, init, layers, module
from mlx_lattice.compat.nn.activations import *
from mlx_lattice.compat.nn.containers import *
from mlx_lattice.compat.nn.layers import *
from mlx_lattice.compat.nn.module import *

__all__ = ["functional", "init"]
__all__ += activations.__all__
__all__ += containers.__all__
__all__ += layers.__all__
__all__ += module.__all__
