"""The layers."""

from math import prod
from typing import Any

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat import nn
from mlx_lattice.compat.nn.convolution import Packable, uniform
from mlx_lattice.compat.torchsparse.nn import functional
from mlx_lattice.compat.torchsparse.tensor import SparseTensor, as_sparse
from mlx_lattice.engine.checks import PerAxis, require_sizes
from mlx_lattice.engine.kernel import KernelSpec

__all__ = ["BatchNorm", "Conv3d", "GlobalAvgPool", "GlobalMaxPool", "GroupNorm", "SparseCrop"]


class Conv3d(Packable):
    """A sparse convolution: submanifold at stride 1, and otherwise strided or transposed.

    ``kernel`` is ``(K, C_in, C_out)``, or ``(C_in, C_out)`` with one tap and stride 1.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: At 1 the output has the input's voxels. Otherwise the coordinates are divided by it,
            or multiplied if ``transposed``.
        padding: Moves a strided window towards negative coordinates. An axis of odd size and stride
            1 is always centred.
        dilation: Has no effect, as in TorchSparse. A value other than 1 gives a warning.
        bias: Whether to add a learned bias.
        transposed: Upsample, back onto the input of the earlier layer of this size and stride.
        generative: With ``transposed``, create new voxels instead.
        config: A `ConvConfig`, in place of the global one.
    """

    _weight_name = "kernel"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(dilation, bool):
            raise ValueError(
                f"dilation is {dilation}, in the place that bias had before TorchSparse 2.1 added "
                f"padding. Pass the arguments after stride by name."
            )
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        require_sizes(spec.volume, in_channels=in_channels, out_channels=out_channels)
        if generative and not transposed:
            raise ValueError("generative is set; it needs transposed=True.")
        axes = zip(spec.size, spec.stride, spec.padding, strict=True)
        self._configure(
            in_channels=int(in_channels),
            out_channels=int(out_channels),
            kernel_size=spec.size,
            kernel_volume=prod(spec.size),
            stride=spec.stride,
            padding=tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in axes),
            dilation=dilation,
            transposed=transposed,
            generative=generative,
            _config=config,
        )
        self.bias = mx.zeros((self.out_channels,)) if bias else None
        self.reset_parameters()

    @property
    def fan(self) -> int:
        """The parameters start uniform within ``±1 / sqrt(fan)``."""
        return self.kernel_volume * (self.out_channels if self.transposed else self.in_channels)

    def reset_parameters(self) -> None:
        """Draw the parameters again."""
        channels = (self.in_channels, self.out_channels)
        is_matrix = self.kernel_volume == 1 and set(self.stride) == {1}
        self.kernel = uniform(channels if is_matrix else (self.kernel_volume, *channels), self.fan)
        if self.bias is not None:
            self.bias = uniform(self.bias.shape, self.fan)

    def _float_weight(self) -> mx.array:
        return self.kernel[None] if self.kernel.ndim == 2 else self.kernel

    def forward(self, input: SparseTensor) -> SparseTensor:
        window = (self.stride, self.padding, self.dilation, self._config)
        return functional.conv3d(
            input,
            self._weight(),
            self.kernel_size,
            self.bias,
            *window,
            self.transposed,
            self.generative,
        )

    def extra_repr(self) -> str:
        shape = f"kernel_size={self.kernel_size}, stride={self.stride}"
        return (
            f"{self.in_channels}, {self.out_channels}, {shape}"
            + ", transposed=True" * self.transposed
        )


class BatchNorm(nn.BatchNorm1d):
    """`mlx_lattice.compat.nn.BatchNorm1d` of the features, with the same arguments."""


class GroupNorm(nn.Module):
    """Normalises each group of consecutive channels, over all the voxels of each batch item.

    Args:
        num_groups: The number of groups. It must divide ``num_channels``.
        num_channels: The number of channels, ``C``.
        eps: Added to the variance.
        affine: Whether to learn a ``(C,)`` scale and shift.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        require_sizes(1, num_groups=num_groups, num_channels=num_channels)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = mx.ones((num_channels,)) if affine else None
        self.bias = mx.zeros((num_channels,)) if affine else None

    def forward(self, input: SparseTensor) -> SparseTensor:
        x, affine = as_sparse(input), {"weight": self.weight, "bias": self.bias}
        return x.with_native(ops.group_norm(x.native, self.num_groups, **affine, eps=self.eps))


class GlobalAvgPool(nn.Module):
    """The mean of each batch item, as a ``(B, C)`` array."""

    def forward(self, input: SparseTensor) -> mx.array:
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    """The maximum of each batch item, as a ``(B, C)`` array."""

    def forward(self, input: SparseTensor) -> mx.array:
        return functional.global_max_pool(input)


class SparseCrop(nn.Module):
    """Keeps the voxels inside a box.

    Args:
        coords_min: The lowest cell to keep. The default is no limit.
        coords_max: The first cell past the box. The default is no limit.
    """

    def __init__(
        self, coords_min: PerAxis | None = None, coords_max: PerAxis | None = None
    ) -> None:
        super().__init__()
        self._configure(coords_min=coords_min, coords_max=coords_max)

    def forward(self, input: SparseTensor) -> SparseTensor:
        return functional.spcrop(input, self.coords_min, self.coords_max)
