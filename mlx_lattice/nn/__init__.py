"""``mlx.nn`` modules for sparse tensors: convolutions, pooling, norms, activations and attention.

They train, freeze, save and quantise like any MLX module. Each casts its parameters to the dtype of
the features, so float32 parameters with float16 features give mixed precision. A size, stride,
padding or dilation is one int or one for each axis.
"""

from mlx_lattice.nn import (
    attention,
    conv,
    feature,
    grid,
    pool,
    quantized_conv,
    quantized_feature,
    subdivision,
)
from mlx_lattice.nn.attention import *
from mlx_lattice.nn.conv import *
from mlx_lattice.nn.feature import *
from mlx_lattice.nn.grid import *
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
__all__ += grid.__all__
