"""The layers that need only the features, which are PyTorch's own."""

from typing import Any

import torch
from torch import nn

__all__ = [
    "MinkowskiBatchNorm",
    "MinkowskiLinear",
    "MinkowskiModuleBase",
    "MinkowskiNetwork",
    "MinkowskiSinusoidal",
    "MinkowskiSyncBatchNorm",
    "MinkowskiToFeature",
]


class MinkowskiModuleBase(nn.Module):
    """The base of the ``Minkowski*`` layers."""


class MinkowskiNetwork(nn.Module):
    """The base of a network with ``D`` spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class MinkowskiLinear(MinkowskiModuleBase):
    """A ``torch.nn.Linear`` of the features, which it holds as ``linear``."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Any) -> Any:
        return input.replace_feature(self.linear(input.F))


class MinkowskiBatchNorm(MinkowskiModuleBase):
    """A ``torch.nn.BatchNorm1d`` of the features, with its arguments, which it holds as ``bn``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        return input.replace_feature(self.bn(input.F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """A `MinkowskiBatchNorm` around a ``torch.nn.SyncBatchNorm``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(*args, **kwargs)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Synchronise each `MinkowskiBatchNorm` of ``module`` in place, and return it."""
        for each in list(module.modules()):
            if type(each) is MinkowskiBatchNorm:
                each.__class__ = cls
                each.bn = nn.SyncBatchNorm.convert_sync_batchnorm(each.bn, process_group)
        return module


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """Computes ``sin(F @ kernel + bias) · coef`` of the features, with all three learned."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Any) -> Any:
        return input.replace_feature(torch.sin(input.F @ self.kernel + self.bias) * self.coef)


class MinkowskiToFeature(MinkowskiModuleBase):
    """Returns the ``(N, C)`` features of a tensor or a field."""

    def forward(self, x: Any) -> torch.Tensor:
        return x.F
