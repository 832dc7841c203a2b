"""``MinkowskiEngine.modules``: residual blocks, with or without squeeze and excitation."""

from typing import Any, ClassVar

from torch import nn

from mlx_lattice.compat.minkowski import modules as compat
from mlx_lattice.torch.minkowski.activations import MinkowskiReLU, MinkowskiSigmoid
from mlx_lattice.torch.minkowski.dense import MinkowskiBatchNorm, MinkowskiLinear
from mlx_lattice.torch.minkowski.layers import (
    MinkowskiBroadcastMultiplication,
    MinkowskiConvolution,
    MinkowskiGlobalAvgPooling,
)

__all__ = ["BasicBlock", "Bottleneck", "SEBasicBlock", "SEBottleneck", "SELayer"]


class _Residual(nn.Module):
    counterpart: ClassVar[Any]
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        stages = self.counterpart.stages(inplanes, planes, stride, dilation)
        for number, (reads, writes, *window) in enumerate(stages, start=1):
            conv = MinkowskiConvolution(reads, writes, *window, dimension=dimension)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(writes, momentum=bn_momentum))
        self.depth = len(stages)
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def _branch(self, x: Any) -> Any:
        for number in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"norm{number}")
            x = norm(conv(x if number == 1 else self.relu(x)))
        return x

    def forward(self, x: Any) -> Any:
        total = self._branch(x)
        total += x if self.downsample is None else self.downsample(x)
        return self.relu(total)


class BasicBlock(_Residual):
    """ResNet's basic block; see `mlx_lattice.compat.minkowski.BasicBlock`."""

    counterpart, expansion = compat.BasicBlock, 1


class Bottleneck(_Residual):
    """ResNet's bottleneck block; see `mlx_lattice.compat.minkowski.Bottleneck`."""

    counterpart, expansion = compat.Bottleneck, 4


class SELayer(nn.Module):
    """Squeeze and excitation: scales each item's channels by a gate on that item's mean."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            MinkowskiLinear(channel, channel // reduction),
            MinkowskiReLU(inplace=True),
            MinkowskiLinear(channel // reduction, channel),
            MinkowskiSigmoid(),
        )
        self.pooling = MinkowskiGlobalAvgPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: Any) -> Any:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class _Gated(_Residual):
    def __init__(
        self, inplanes: int, planes: int, *args: Any, reduction: int = 16, D: int = 3, **kwargs: Any
    ) -> None:
        kwargs["dimension"] = D
        super().__init__(inplanes, planes, *args, **kwargs)
        self.se = SELayer(planes * self.expansion, reduction)

    def _branch(self, x: Any) -> Any:
        return self.se(super()._branch(x))


class SEBasicBlock(_Gated, BasicBlock):
    """A `BasicBlock` whose branch ends in an `SELayer`."""


class SEBottleneck(_Gated, Bottleneck):
    """A `Bottleneck` whose branch ends in an `SELayer`."""
