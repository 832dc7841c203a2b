"""Convolutions."""

from typing import Any

import mlx.core as mx

from mlx_lattice.compat.minkowski.base import MinkowskiTensor
from mlx_lattice.compat.minkowski.enums import ConvolutionMode, require_member
from mlx_lattice.compat.minkowski.kernels import KernelGenerator
from mlx_lattice.compat.minkowski.tensors import SparseTensor, as_sparse
from mlx_lattice.compat.minkowski.windows import WindowLayer
from mlx_lattice.compat.nn import functional
from mlx_lattice.compat.nn.convolution import Packable, convolved, uniform
from mlx_lattice.core.quantized import AnyWeight
from mlx_lattice.engine.checks import PerAxis, require_sizes

__all__ = [
    "MinkowskiChannelwiseConvolution",
    "MinkowskiConvolution",
    "MinkowskiConvolutionTranspose",
    "MinkowskiGenerativeConvolutionTranspose",
]


def _convolve(
    layer: WindowLayer, input: Any, weight: AnyWeight, coordinates: Any, groups: int = 1
) -> SparseTensor:
    x = as_sparse(input, layer.dimension)
    x, spec, family, key, options = layer._plan(x, layer.kernel_generator._spec, coordinates)
    if key is x._key and family == "forward":
        family, options = "submanifold", {}
    return x._on(
        key, convolved(x.native, weight, layer.bias, spec, family, groups=groups, **options)
    )


class MinkowskiConvolutionBase(WindowLayer, Packable):
    """What the convolutions share. `MinkowskiConvolution` describes the arguments."""

    _weight_name = "kernel"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, dilation, kernel_generator, expand_coordinates, dimension
        )
        require_member(convolution_mode, ConvolutionMode, "convolution_mode")
        volume = self.kernel_generator.kernel_volume
        require_sizes(volume, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.convolution_mode = convolution_mode
        self.use_mm = volume == 1 and set(self.stride) == {1}
        self.bias = mx.zeros((1, self.out_channels)) if bias else None
        self.reset_parameters()

    @property
    def fan(self) -> int:
        """The parameters start uniform within ``±1 / sqrt(fan)``."""
        channels = self.out_channels if self.is_transpose else self.in_channels
        return self.kernel_generator.kernel_volume * channels

    def reset_parameters(self, is_transpose: bool | None = None) -> None:
        """Draw the parameters again."""
        volume, channels = (
            self.kernel_generator.kernel_volume,
            (self.in_channels, self.out_channels),
        )
        fan = self.fan if is_transpose is None else volume * channels[is_transpose]
        self.kernel = uniform(channels if self.use_mm else (volume, *channels), fan)
        if self.bias is not None:
            self.bias = uniform(self.bias.shape, fan)

    def _float_weight(self) -> mx.array:
        return self.kernel.T if self.kernel.ndim == 2 else self.kernel

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """Convolve; onto ``coordinates``, if a tensor, a key or an array of them is given."""
        if self.kernel_generator._spec.is_pointwise and coordinates is None:
            is_pooled = isinstance(input, MinkowskiTensor) and not any(input.tensor_stride)
            if is_pooled or self.is_transpose or self.expand_coordinates:
                bias = None if self.bias is None else self.bias.reshape(-1)
                return functional.linear(as_sparse(input, self.dimension), self._weight(), bias)
        return _convolve(self, input, self._weight(), coordinates)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """A sparse convolution: ``y[u] = Σ x[u + offset] · W[offset]``.

    The output has the input's coordinates, rounded down to the new tensor stride.

    ``kernel`` is ``(K, C_in, C_out)``, or ``(C_in, C_out)`` with one tap and stride 1, and ``bias``
    is ``(1, C_out)``. Call it as ``layer(x, coordinates)`` to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size on each axis. An odd size is centred, and an even one starts
            at 0.
        stride: The factor by which the tensor stride changes.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        expand_coordinates: Whether the output has every cell that the kernel reaches.
        convolution_mode: Accepted, with no effect on results.
        dimension: The number of spatial axes, ``D``.
    """


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution, which upsamples: ``y[v + offset] += x[v] · W[offset]``.

    The output lies on the manager's map of the finer tensor stride. If there is none, it has every
    cell that the kernel reaches.

    ``kernel`` is ``(K, C_in, C_out)``, or ``(C_in, C_out)`` with one tap and stride 1, and ``bias``
    is ``(1, C_out)``. Call it as ``layer(x, coordinates)`` to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size on each axis. An odd size is centred, and an even one starts
            at 0.
        stride: The factor by which the tensor stride changes.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        expand_coordinates: Whether the output has every cell that the kernel reaches.
        convolution_mode: Accepted, with no effect on results.
        dimension: The number of spatial axes, ``D``.
    """

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution whose output has every cell that the kernel reaches.

    ``kernel`` is ``(K, C_in, C_out)``, or ``(C_in, C_out)`` with one tap and stride 1, and ``bias``
    is ``(1, C_out)``. Call it as ``layer(x, coordinates)`` to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size on each axis. An odd size is centred, and an even one starts
            at 0.
        stride: The factor by which the tensor stride changes.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        convolution_mode: Accepted, with no effect on results.
        dimension: The number of spatial axes, ``D``.
    """

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = (kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(in_channels, out_channels, *shape, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(WindowLayer):
    """A depthwise convolution, which convolves each channel by itself.

    ``kernel`` is ``(K, C)``, and ``bias`` is ``(1, C)``.

    Args:
        in_channels: The number of channels, ``C``.
        kernel_size: The kernel's size on each axis. An odd size is centred, and an even one starts
            at 0.
        stride: The factor by which the tensor stride changes.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        dimension: The number of spatial axes, ``D``.
    """

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)
        volume = self.kernel_generator.kernel_volume
        require_sizes(volume, in_channels=in_channels)
        self.in_channels = channels = int(in_channels)
        self.kernel = uniform((volume, channels), self.fan)
        self.bias = uniform((1, channels), self.fan) if bias else None

    @property
    def fan(self) -> int:
        """The parameters start uniform within ``±1 / sqrt(fan)``."""
        return self.kernel_generator.kernel_volume * self.in_channels

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        """Convolve; onto ``coords``, if a tensor, a key or an array of them is given."""
        return _convolve(self, input, self.kernel[:, None], coords, self.in_channels)
