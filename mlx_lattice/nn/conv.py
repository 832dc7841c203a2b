"""Convolution modules."""

from mlx_lattice.core.quantized import require_affine
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.kernel import KernelSpec, Region
from mlx_lattice.nn._layer import Forward, Generative, Layer, Submanifold, Transposed
from mlx_lattice.nn.quantized_conv import quantized_form

__all__ = [
    "Conv3d",
    "ConvNd",
    "ConvTranspose3d",
    "ConvTransposeNd",
    "GenerativeConvTranspose3d",
    "GenerativeConvTransposeNd",
    "NormalizedConvTranspose3d",
    "NormalizedGenerativeConvTranspose3d",
    "NormalizedSubmConv3d",
    "SubmConv3d",
    "SubmConvNd",
]


class _Float(Layer):
    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        *,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Layer:
        """The quantised layer, of 4 bits by default; ``mlx.nn.quantize`` calls this.

        A depthwise layer returns itself: with one input channel to a group, packing would grow it.
        """
        require_affine(mode, quantize_input)
        if self.groups > 1 and self.groups == self.in_channels:
            return self
        return quantized_form(self, group_size, 4 if bits is None else bits)


class ConvNd(_Float, Forward):
    """`conv_nd` as a module, for ``ndim`` spatial axes.

    ``weight`` is ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)`` for a
    cross or custom region. Parameters are cast to the features' dtype at each call, which gives
    mixed precision.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        expand: bool = False,
        groups: int = 1,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, ndim=ndim, region=region)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class SubmConvNd(_Float, Submanifold):
    """`subm_conv_nd` as a module, for ``ndim`` spatial axes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        ndim: int,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        bias: bool = True,
        groups: int = 1,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation, ndim=ndim, region=region)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)


class ConvTransposeNd(_Float, Transposed):
    """`conv_transpose_nd` as a module, for ``ndim`` spatial axes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        ndim: int,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        expand: bool = False,
        groups: int = 1,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, ndim=ndim, region=region)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class GenerativeConvTransposeNd(_Float, Generative):
    """`generative_conv_transpose_nd` as a module, for ``ndim`` spatial axes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        ndim: int,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        bias: bool = True,
        groups: int = 1,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, stride, ndim=ndim, region=region)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)


class Conv3d(ConvNd):
    """`conv3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        expand: bool = False,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class SubmConv3d(SubmConvNd):
    """`subm_conv3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)


class ConvTranspose3d(ConvTransposeNd):
    """`conv_transpose3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        expand: bool = False,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class GenerativeConvTranspose3d(GenerativeConvTransposeNd):
    """`generative_conv_transpose3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)


class NormalizedSubmConv3d(SubmConv3d):
    """`normalized_subm_conv3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        bias: bool = True,
        eps: float = 1e-08,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, eps=eps)
        self._initialize(bias)


class NormalizedConvTranspose3d(ConvTranspose3d):
    """`normalized_conv_transpose3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        eps: float = 1e-08,
        expand: bool = False,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand, eps=eps)
        self._initialize(bias)


class NormalizedGenerativeConvTranspose3d(GenerativeConvTranspose3d):
    """`normalized_generative_conv_transpose3d` as a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        bias: bool = True,
        eps: float = 1e-08,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        self._configure(in_channels, out_channels, spec, groups=groups, eps=eps)
        self._initialize(bias)
