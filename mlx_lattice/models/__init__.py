"""Ready-made networks: the MinkUNet family and its residual blocks, with random weights."""

from mlx_lattice.models import blocks, minkunet
from mlx_lattice.models.blocks import *
from mlx_lattice.models.minkunet import *

__all__: list[str] = []
__all__ += blocks.__all__
__all__ += minkunet.__all__
