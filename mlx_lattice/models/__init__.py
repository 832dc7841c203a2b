"""Ready-made networks: the MinkUNet family with its residual blocks, and Point Transformer V3."""

from mlx_lattice.models import blocks, minkunet
from mlx_lattice.models.blocks import *
from mlx_lattice.models.minkunet import *
from mlx_lattice.models.point_transformer import network
from mlx_lattice.models.point_transformer.network import *

__all__: list[str] = []
__all__ += blocks.__all__
__all__ += minkunet.__all__
__all__ += network.__all__
