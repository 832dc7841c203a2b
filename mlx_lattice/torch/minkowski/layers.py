"""The layers that need coordinates."""

from typing import Any

import torch
from torch import nn

from mlx_lattice.compat import minkowski as compat
from mlx_lattice.torch.adapter import Operand
from mlx_lattice.torch.layers import Lifted, lift
from mlx_lattice.torch.minkowski.dense import MinkowskiModuleBase
from mlx_lattice.torch.minkowski.tensors import rows_of

__all__ = [
    "MinkowskiAvgPooling",
    "MinkowskiBroadcast",
    "MinkowskiBroadcastAddition",
    "MinkowskiBroadcastConcatenation",
    "MinkowskiBroadcastMultiplication",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiConvolution",
    "MinkowskiConvolutionBase",
    "MinkowskiConvolutionTranspose",
    "MinkowskiGenerativeConvolutionTranspose",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiInstanceNorm",
    "MinkowskiInterpolation",
    "MinkowskiMaxPooling",
    "MinkowskiPoolingBase",
    "MinkowskiPoolingTranspose",
    "MinkowskiPruning",
    "MinkowskiStableInstanceNorm",
    "MinkowskiSumPooling",
    "MinkowskiToDenseTensor",
    "MinkowskiToSparseTensor",
    "MinkowskiUnion",
]


class MinkowskiLayer(Lifted, MinkowskiModuleBase):
    """The base of the layers that run in MLX."""


class MinkowskiPoolingBase(MinkowskiLayer):
    """The base of the local pooling layers."""

    def forward(self, input: Any, coordinates: Any = None) -> Any:
        return super().forward(input, rows_of(coordinates))


class MinkowskiConvolutionBase(MinkowskiLayer):
    """The base of the convolutions."""

    parameter_names, is_product = ("kernel", "bias"), True

    def take_after(self, layer: Any) -> None:
        self.is_transpose = layer.is_transpose
        super().take_after(layer)

    def forward(self, input: Any, coordinates: Any = None, *, coords: Any = None) -> Any:
        return super().forward(input, rows_of(coordinates if coords is None else coords))


class _Normalization(MinkowskiLayer):
    parameter_names = ("weight", "bias")

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)


class _OfDense(MinkowskiLayer):
    def forward(self, input: Any) -> Any:
        return super().forward(Operand(input) if isinstance(input, torch.Tensor) else input)


MinkowskiConvolution = lift(compat.MinkowskiConvolution, MinkowskiConvolutionBase)
MinkowskiConvolutionTranspose = lift(compat.MinkowskiConvolutionTranspose, MinkowskiConvolutionBase)
MinkowskiGenerativeConvolutionTranspose = lift(
    compat.MinkowskiGenerativeConvolutionTranspose, MinkowskiConvolutionBase
)
MinkowskiChannelwiseConvolution = lift(
    compat.MinkowskiChannelwiseConvolution, MinkowskiConvolutionBase
)
MinkowskiAvgPooling = lift(compat.MinkowskiAvgPooling, MinkowskiPoolingBase, is_linear=True)
MinkowskiMaxPooling = lift(compat.MinkowskiMaxPooling, MinkowskiPoolingBase)
MinkowskiSumPooling = lift(compat.MinkowskiSumPooling, MinkowskiPoolingBase, is_linear=True)
MinkowskiPoolingTranspose = lift(
    compat.MinkowskiPoolingTranspose, MinkowskiPoolingBase, is_linear=True
)
MinkowskiGlobalPooling = lift(compat.MinkowskiGlobalPooling, MinkowskiLayer)
MinkowskiBroadcast = lift(compat.MinkowskiBroadcast, MinkowskiLayer, is_linear=True)
MinkowskiBroadcastAddition = lift(compat.MinkowskiBroadcastAddition, MinkowskiLayer, is_linear=True)
MinkowskiBroadcastConcatenation = lift(
    compat.MinkowskiBroadcastConcatenation, MinkowskiLayer, is_linear=True
)
MinkowskiBroadcastMultiplication = lift(compat.MinkowskiBroadcastMultiplication, MinkowskiLayer)
MinkowskiPruning = lift(compat.MinkowskiPruning, MinkowskiLayer, is_linear=True)
MinkowskiUnion = lift(compat.MinkowskiUnion, MinkowskiLayer, is_linear=True)
MinkowskiInterpolation = lift(compat.MinkowskiInterpolation, MinkowskiLayer, is_linear=True)
MinkowskiToDenseTensor = lift(compat.MinkowskiToDenseTensor, MinkowskiLayer, is_linear=True)
MinkowskiGlobalAvgPooling = lift(
    compat.MinkowskiGlobalAvgPooling, MinkowskiGlobalPooling, is_linear=True
)
MinkowskiGlobalMaxPooling = lift(compat.MinkowskiGlobalMaxPooling, MinkowskiGlobalPooling)
MinkowskiGlobalSumPooling = lift(
    compat.MinkowskiGlobalSumPooling, MinkowskiGlobalPooling, is_linear=True
)
MinkowskiInstanceNorm = lift(compat.MinkowskiInstanceNorm, _Normalization)
MinkowskiStableInstanceNorm = lift(compat.MinkowskiStableInstanceNorm, _Normalization)
MinkowskiToSparseTensor = lift(compat.MinkowskiToSparseTensor, _OfDense)
