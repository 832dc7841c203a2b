"""Residual blocks with squeeze and excitation."""

from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski.activations import MinkowskiReLU, MinkowskiSigmoid
from mlx_lattice.compat.minkowski.MinkowskiOps import MinkowskiLinear
from mlx_lattice.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck, _Residual
from mlx_lattice.compat.minkowski.pooling import (
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalAvgPooling,
)
from mlx_lattice.compat.minkowski.tensors import SparseTensor

__all__ = ["SEBasicBlock", "SEBottleneck", "SELayer"]


class SELayer(nn.Module):
    """Squeeze and excitation: scales each item's channels by a gate on that item's mean.

    Args:
        channel: The number of channels.
        reduction: The factor by which the gate's hidden layer is narrower.
        D: Has no effect.
    """

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        narrow = channel // reduction
        squeeze, excite = MinkowskiLinear(channel, narrow), MinkowskiLinear(narrow, channel)
        self.fc = nn.Sequential(squeeze, MinkowskiReLU(), excite, MinkowskiSigmoid())
        self.pooling = MinkowskiGlobalAvgPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class _Gated(_Residual):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        *,
        reduction: int = 16,
        D: int = 3,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    def _branch(self, x: SparseTensor) -> SparseTensor:
        return self.se(super()._branch(x))


class SEBasicBlock(_Gated, BasicBlock):
    """A `BasicBlock` whose branch ends in an `SELayer`.

    Args:
        inplanes: The number of input channels.
        planes: The number of output channels.
        stride: The stride of the first convolution of size 3.
        dilation: The dilation of the convolutions of size 3.
        downsample: The module that makes the shortcut. The default is the input itself.
        reduction: The factor by which the gate's hidden layer is narrower.
        D: The number of spatial axes.
    """


class SEBottleneck(_Gated, Bottleneck):
    """A `Bottleneck` whose branch ends in an `SELayer`.

    Args:
        inplanes: The number of input channels.
        planes: The width inside the block. The output has ``4 * planes`` channels.
        stride: The stride of the first convolution of size 3.
        dilation: The dilation of the convolutions of size 3.
        downsample: The module that makes the shortcut. The default is the input itself.
        reduction: The factor by which the gate's hidden layer is narrower.
        D: The number of spatial axes.
    """
