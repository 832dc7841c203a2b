"""Functions of a tensor's or a field's features: those of `mlx_lattice.compat.nn.functional`."""

from mlx_lattice.compat.nn import functional as _functional
from mlx_lattice.compat.nn.functional import *  # noqa: F403

__all__: list[str] = []
__all__ += _functional.__all__
