"""Functions on sparse tensors. `mlx_lattice.nn` has the modules that hold their parameters.

In shapes, ``N`` counts a tensor's rows, which are its voxels, ``C`` its channels, ``D`` its spatial
axes and ``B`` its batch items. ``P`` counts points, and ``K`` the taps of a kernel, which are its
offsets. A size, stride, padding or dilation is one int or one for each axis.
"""

from mlx_lattice.ops import (
    attention,
    broadcast,
    checkpointing,
    conv,
    coords,
    entropy,
    feature,
    fusion,
    grid,
    pool,
    quantization,
    relations,
    segments,
    subdivision,
    tensor,
)
from mlx_lattice.ops.attention import *
from mlx_lattice.ops.broadcast import *
from mlx_lattice.ops.checkpointing import *
from mlx_lattice.ops.conv import *
from mlx_lattice.ops.coords import *
from mlx_lattice.ops.entropy import *
from mlx_lattice.ops.feature.activations import *
from mlx_lattice.ops.feature.dense import *
from mlx_lattice.ops.feature.losses import *
from mlx_lattice.ops.feature.norms import *
from mlx_lattice.ops.fusion import *
from mlx_lattice.ops.grid import *
from mlx_lattice.ops.pool import *
from mlx_lattice.ops.quantization import *
from mlx_lattice.ops.relations import *
from mlx_lattice.ops.segments import *
from mlx_lattice.ops.subdivision import *
from mlx_lattice.ops.tensor import build_sparse_alignment as build_sparse_alignment
from mlx_lattice.ops.tensor.algebra import *
from mlx_lattice.ops.tensor.construction import *
from mlx_lattice.ops.tensor.selection import *

__all__: list[str] = []
__all__ += broadcast.__all__
__all__ += checkpointing.__all__
__all__ += conv.__all__
__all__ += entropy.__all__
__all__ += feature.__all__
__all__ += fusion.__all__
__all__ += pool.__all__
__all__ += quantization.__all__
__all__ += tensor.__all__
__all__ += coords.__all__
__all__ += subdivision.__all__
__all__ += relations.__all__
__all__ += attention.__all__
__all__ += grid.__all__
__all__ += segments.__all__
