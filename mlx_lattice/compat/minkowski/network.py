"""The base classes of layers and networks."""

from mlx_lattice.compat.nn import Module

__all__ = ["MinkowskiModuleBase", "MinkowskiNetwork"]


class MinkowskiModuleBase(Module):
    """The base of the ``Minkowski*`` layers."""


class MinkowskiNetwork(Module):
    """The base of a network. Subclasses define ``forward``.

    Args:
        D: The number of spatial axes.
    """

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
