"""The residual blocks and units that the networks are made of."""

from mlx_lattice import nn, ops
from mlx_lattice.core import SparseTensor
from mlx_lattice.nn.module import Module

__all__ = ["BasicBlock", "Bottleneck", "Unit"]


def _submanifold(in_channels: int, out_channels: int, kernel_size: int, ndim: int) -> nn.SubmConvNd:
    return nn.SubmConvNd(in_channels, out_channels, ndim=ndim, kernel_size=kernel_size, bias=False)


class Unit(Module):
    """A convolution, followed by a batch norm and optionally a ReLU, which run fused.

    Args:
        conv: A convolution module, whose ``out_channels`` sizes the norm.
        relu: Whether to end with a ReLU.
    """

    def __init__(self, conv: Module, *, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = conv, nn.BatchNorm(conv.out_channels), relu

    @ops.fused
    def __call__(self, x: SparseTensor) -> SparseTensor:
        y = self.norm(self.conv(x))
        return ops.relu(y) if self.relu else y


class _Residual(Module):
    expansion: int

    def __init__(self, in_channels: int, planes: int, ndim: int) -> None:
        super().__init__()
        self.out_channels = planes * self.expansion
        if in_channels != self.out_channels:
            self.shortcut = Unit(_submanifold(in_channels, self.out_channels, 1, ndim), relu=False)

    def _branch(self, x: SparseTensor) -> SparseTensor:
        raise NotImplementedError

    @ops.fused
    def __call__(self, x: SparseTensor, skip: SparseTensor | None = None) -> SparseTensor:
        """Apply the block.

        Args:
            x: The input.
            skip: A skip connection. The block then reads ``cat([x, skip])``, without copying it.
        """
        x = x if skip is None else ops.cat([x, skip])
        return ops.relu(self._branch(x) + (self.shortcut(x) if "shortcut" in self else x))


class BasicBlock(_Residual):
    """ResNet's basic block: two submanifold convolutions of size 3, added to a shortcut.

    Each convolution is followed by a batch norm. If the width changes, the shortcut is a
    convolution of size 1 with a norm. The output has the input's voxels.

    Args:
        in_channels: The number of input channels, with those of any skip connection.
        planes: The number of output channels.
        ndim: The number of spatial axes, ``D``.
    """

    expansion = 1

    def __init__(self, in_channels: int, planes: int, *, ndim: int = 3) -> None:
        super().__init__(in_channels, planes, ndim)
        self.conv1, self.norm1 = _submanifold(in_channels, planes, 3, ndim), nn.BatchNorm(planes)
        self.conv2, self.norm2 = _submanifold(planes, planes, 3, ndim), nn.BatchNorm(planes)

    def _branch(self, x: SparseTensor) -> SparseTensor:
        return self.norm2(self.conv2(ops.relu(self.norm1(self.conv1(x)))))


class Bottleneck(_Residual):
    """ResNet's bottleneck block: submanifold convolutions of size 1, 3 and 1, added to a shortcut.

    Each convolution is followed by a batch norm. If the width changes, the shortcut is a
    convolution of size 1 with a norm. The output has the input's voxels.

    Args:
        in_channels: The number of input channels, with those of any skip connection.
        planes: The width inside the block. The output has ``4 * planes`` channels.
        ndim: The number of spatial axes, ``D``.
    """

    expansion = 4

    def __init__(self, in_channels: int, planes: int, *, ndim: int = 3) -> None:
        super().__init__(in_channels, planes, ndim)
        wide = self.out_channels
        self.conv1, self.norm1 = _submanifold(in_channels, planes, 1, ndim), nn.BatchNorm(planes)
        self.conv2, self.norm2 = _submanifold(planes, planes, 3, ndim), nn.BatchNorm(planes)
        self.conv3, self.norm3 = _submanifold(planes, wide, 1, ndim), nn.BatchNorm(wide)

    def _branch(self, x: SparseTensor) -> SparseTensor:
        x = ops.relu(self.norm1(self.conv1(x)))
        x = ops.relu(self.norm2(self.conv2(x)))
        return self.norm3(self.conv3(x))
