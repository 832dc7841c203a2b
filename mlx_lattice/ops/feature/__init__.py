"""Operations on features alone. Those on tensors keep the identity and all metadata."""

from mlx_lattice.ops.feature import activations, dense, losses, norms
from mlx_lattice.ops.feature.activations import *
from mlx_lattice.ops.feature.dense import *
from mlx_lattice.ops.feature.losses import *
from mlx_lattice.ops.feature.norms import *

__all__: list[str] = []
__all__ += activations.__all__
__all__ += dense.__all__
__all__ += losses.__all__
__all__ += norms.__all__
