"""``torchsparse.nn``."""

from typing import Any

from torch import nn

from mlx_lattice.compat.torchsparse import nn as compat
from mlx_lattice.torch.layers import Lifted, lift
from mlx_lattice.torch.torchsparse import functional
from mlx_lattice.torch.torchsparse.tensor import SparseTensor

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "SparseCrop",
]


class _Layer(Lifted):
    """The base of the layers without parameters."""


class _Convolution(Lifted):
    parameter_names = ("kernel", "bias")

    def take_after(self, layer: Any) -> None:
        self._config = layer._config
        super().take_after(layer)

    def forward(self, input: SparseTensor) -> SparseTensor:
        return functional.conv3d(
            *(input, self.kernel, self.kernel_size, self.bias),
            *(self.stride, self.padding, self.dilation, self._config),
            *(self.transposed, self.generative),
        )


Conv3d = lift(compat.Conv3d, _Convolution)
GlobalAvgPool = lift(compat.GlobalAvgPool, _Layer, is_linear=True)
GlobalMaxPool = lift(compat.GlobalMaxPool, _Layer)
SparseCrop = lift(compat.SparseCrop, _Layer, is_linear=True)


class GroupNorm(nn.GroupNorm, Lifted):
    """``torch.nn.GroupNorm`` over all the voxels of each batch item."""

    counterpart, parameter_names = compat.GroupNorm, ("weight", "bias")
    forward = Lifted.forward


class _OfFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        return functional.fapply(input, super().forward)


class BatchNorm(_OfFeatures, nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d`` of the features."""


class InstanceNorm(_OfFeatures, nn.InstanceNorm1d):
    """``torch.nn.InstanceNorm1d`` of the features, which takes each row for a channel."""


class ReLU(_OfFeatures, nn.ReLU):
    """``torch.nn.ReLU`` of the features."""


class LeakyReLU(_OfFeatures, nn.LeakyReLU):
    """``torch.nn.LeakyReLU`` of the features."""


class SiLU(_OfFeatures, nn.SiLU):
    """``torch.nn.SiLU`` of the features."""
