"""Building tensors, selecting their rows, and arithmetic between them."""

from mlx_lattice.core.coords.alignment import build_sparse_alignment
from mlx_lattice.ops.tensor import algebra, construction, selection
from mlx_lattice.ops.tensor.algebra import *
from mlx_lattice.ops.tensor.construction import *
from mlx_lattice.ops.tensor.selection import *

__all__: list[str] = ["build_sparse_alignment"]
__all__ += algebra.__all__
__all__ += construction.__all__
__all__ += selection.__all__
