"""Modules that split cells into their children, or pack children into channels."""

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.core.tensor import SparseTensor, Target
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.nn.module import Module

__all__ = ["ChannelToSpace", "SpaceToChannel", "Subdivide"]


class _ByFactor(Module):
    def __init__(self, factor: PerAxis = 2) -> None:
        super().__init__()
        self.factor = factor

    def extra_repr(self) -> str:
        return f"factor={self.factor}"


class Subdivide(_ByFactor):
    """Upsamples by splitting each voxel into its children, which copy its features.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest. Call it as
    ``layer(x, mask)`` to make only some of them.

    Args:
        factor: The number of children along each axis.
    """

    def __call__(
        self, x: SparseTensor, mask: mx.array | None = None, *, coordinates: Target | None = None
    ) -> SparseTensor:
        """Upsample.

        Args:
            x: A sparse tensor of ``N`` rows, whose stride ``factor`` divides.
            mask: ``(N, K)`` bool, the children to make.
            coordinates: The output voxels, in place of a mask: a tensor, a key or a coordinate
                array.
        """
        return ops.subdivide(x, mask, factor=self.factor, coordinates=coordinates)


class SpaceToChannel(_ByFactor):
    """Downsamples without loss, by packing the features of each cell's children side by side.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest. So ``C`` channels
    become ``K·C``, with zeros for absent children.

    Args:
        factor: The number of children along each axis.
    """

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.space_to_channel(x, factor=self.factor)


class ChannelToSpace(_ByFactor):
    """Upsamples by dealing each voxel's channels out to its children, undoing `SpaceToChannel`.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest. So ``K·C`` channels
    become ``C``. The result returns to the voxels that the input was downsampled from, and has
    every child if there are none. Call it as ``layer(x, mask)`` to choose the children yourself.

    Args:
        factor: The number of children along each axis.
        expand: Make every child, even if the input was downsampled.
    """

    def __init__(self, factor: PerAxis = 2, *, expand: bool = False) -> None:
        super().__init__(factor)
        self.expand = expand

    def __call__(
        self, x: SparseTensor, mask: mx.array | None = None, *, coordinates: Target | None = None
    ) -> SparseTensor:
        """Upsample.

        Args:
            x: A sparse tensor of ``N`` rows and ``K·C`` channels, whose stride ``factor`` divides.
            mask: ``(N, K)`` bool, the children to make.
            coordinates: The output voxels, in place of a mask: a tensor, a key or a coordinate
                array.
        """
        return ops.channel_to_space(
            x, mask, factor=self.factor, coordinates=coordinates, expand=self.expand
        )
