"""``mlx.nn`` modules over sparse tensors."""

from mlx_lattice.nn import (
    attention,
    conv,
    feature,
    pool,
    quantized_conv,
    quantized_feature,
    subdivision,
)
from mlx_lattice.nn.attention import *
from mlx_lattice.nn.conv import *
from mlx_lattice.nn.feature import *
from mlx_lattice.nn.pool import *
from mlx_lattice.nn.quantized_conv import *
from mlx_lattice.nn.quantized_feature import *
from mlx_lattice.nn.subdivision import *

__all__: list[str] = []
__all__ += conv.__all__
__all__ += feature.__all__
__all__ += pool.__all__
__all__ += quantized_conv.__all__
__all__ += quantized_feature.__all__
__all__ += subdivision.__all__
__all__ += attention.__all__
