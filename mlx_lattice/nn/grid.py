"""Grid pooling and unpooling, as point transformers use them."""

from typing import get_args

from mlx_lattice import ops
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.engine.checks import PerAxis, require_choice
from mlx_lattice.nn.module import Module
from mlx_lattice.ops.segments import Reduce

__all__ = ["GridPool", "GridUnpool"]


class GridPool(Module):
    """Merges the voxels that have the same ``floor(coords / stride)``. It has no parameters.

    Args:
        stride: The factor by which the resolution falls, as one int or one for each axis.
        reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.
    """

    def __init__(self, stride: PerAxis = 2, *, reduce: Reduce = "max") -> None:
        super().__init__()
        require_choice(reduce, get_args(Reduce), "reduce")
        self.stride, self.reduce = stride, reduce

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.grid_pool(x, self.stride, reduce=self.reduce)

    def extra_repr(self) -> str:
        return f"stride={self.stride}, reduce={self.reduce!r}"


class GridUnpool(Module):
    """Gives each voxel of a finer tensor the features of the cell that holds it, or else zeros."""

    def __call__(self, x: SparseTensor, target: SparseTensor) -> SparseTensor:
        """Unpool.

        Args:
            x: A sparse tensor, such as `GridPool` returns.
            target: The tensor to take the voxels of. Its stride must divide that of ``x``.
        """
        return ops.grid_unpool(x, target)
