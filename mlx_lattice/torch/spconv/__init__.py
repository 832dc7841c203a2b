"""spconv 2 for PyTorch. After `mlx_lattice.torch.install`, this is ``spconv.pytorch``."""

from mlx_lattice.compat.spconv import ConvAlgo, __version__
from mlx_lattice.torch.spconv import conv, core, modules, pool, tables
from mlx_lattice.torch.spconv.conv import *
from mlx_lattice.torch.spconv.core import *
from mlx_lattice.torch.spconv.modules import *
from mlx_lattice.torch.spconv.pool import *
from mlx_lattice.torch.spconv.tables import *

__all__ = ["ConvAlgo", "__version__"]
__all__ += conv.__all__
__all__ += core.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__
