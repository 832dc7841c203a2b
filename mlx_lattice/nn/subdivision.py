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
    """`subdivide` as a module."""

    def __call__(
        self, x: SparseTensor, mask: mx.array | None = None, *, coordinates: Target | None = None
    ) -> SparseTensor:
        return ops.subdivide(x, mask, factor=self.factor, coordinates=coordinates)


class SpaceToChannel(_ByFactor):
    """`space_to_channel` as a module."""

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.space_to_channel(x, factor=self.factor)


class ChannelToSpace(_ByFactor):
    """`channel_to_space` as a module."""

    def __init__(self, factor: PerAxis = 2, *, expand: bool = False) -> None:
        super().__init__(factor)
        self.expand = expand

    def __call__(
        self, x: SparseTensor, mask: mx.array | None = None, *, coordinates: Target | None = None
    ) -> SparseTensor:
        return ops.channel_to_space(
            x, mask, factor=self.factor, coordinates=coordinates, expand=self.expand
        )
