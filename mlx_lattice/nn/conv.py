"""Convolution modules."""

from mlx_lattice.core.quantized import require_affine
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.kernel import KernelSpec, Region, forward_spec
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
        """Make the quantised form of this layer. ``mlx.nn.quantize`` calls this.

        A depthwise layer returns itself, because packing groups of one channel would make it
        larger.

        Args:
            group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or
                32 if there are fewer than 64 input channels.
            bits: Bits for each weight, 4 or 8. The default is 4.
            mode: It must be ``"affine"``.
            quantize_input: It must be false, since activations stay float.
        """
        require_affine(mode, quantize_input)
        if self.groups > 1 and self.groups == self.in_channels:
            return self
        return quantized_form(self, group_size, 4 if bits is None else bits)


class ConvNd(_Float, Forward):
    """A sparse convolution in any dimension, which may also downsample.

    Through tap ``t``, output cell ``o`` reads input cell ``o·stride + (t − c)·dilation − p``,
    where ``c`` centres an odd size and is 0 for an even one, and ``p`` is ``padding + shift``.
    The result has a new coordinate identity even at stride 1, unless the kernel is pointwise.

    ``weight`` is ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)`` for a
    cross or a table of offsets. Call it as ``layer(x, coordinates=...)`` to choose the output
    voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        ndim: The number of spatial axes, ``D``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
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
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift, ndim, region)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class SubmConvNd(_Float, Submanifold):
    """A submanifold convolution in any dimension, whose output has the input's voxels.

    The kernel is centred on each voxel, and absent neighbours count as 0. Layers of one size and
    dilation on the same voxels share one cached kernel map.

    ``weight`` is ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)`` for a
    cross or a table of offsets.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        ndim: The number of spatial axes, ``D``.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
    """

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
    """A transposed convolution in any dimension, which upsamples.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t·dilation − padding``. If
    the input was downsampled by this stride, the result returns to the voxels from before that,
    like spconv's inverse convolution. Otherwise it has every cell that the kernel reaches.

    ``weight`` is ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)`` for a
    cross or a table of offsets. Call it as ``layer(x, coordinates=...)`` to choose the output
    voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        ndim: The number of spatial axes, ``D``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
    """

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
    """A transposed convolution in any dimension, which upsamples onto new voxels.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t``. The result has every
    cell that the kernel reaches, in the order in which they are first reached.

    ``weight`` is ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)`` for a
    cross or a table of offsets. Call it as ``layer(x, coordinates=...)`` to choose the output
    voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        ndim: The number of spatial axes, ``D``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        bias: Whether to add a learned ``(C_out,)`` bias.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
    """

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
    """A 3-D sparse convolution, which may also downsample.

    Through tap ``t``, output cell ``o`` reads input cell ``o·stride + (t − c)·dilation − p``,
    where ``c`` centres an odd size and is 0 for an even one, and ``p`` is ``padding + shift``.
    The result has a new coordinate identity even at stride 1, unless the kernel is pointwise.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``. Call it as ``layer(x, coordinates=...)``
    to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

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
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)


class SubmConv3d(SubmConvNd):
    """A 3-D submanifold convolution, whose output has the input's voxels.

    The kernel is centred on each voxel, and absent neighbours count as 0. Layers of one size and
    dilation on the same voxels share one cached kernel map.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
    """A 3-D transposed convolution, which upsamples.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t·dilation − padding``. If
    the input was downsampled by this stride, the result returns to the voxels from before that,
    like spconv's inverse convolution. Otherwise it has every cell that the kernel reaches.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``. Call it as ``layer(x, coordinates=...)``
    to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
    """A 3-D transposed convolution, which upsamples onto new voxels.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t``. The result has every
    cell that the kernel reaches, in the order in which they are first reached.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``. Call it as ``layer(x, coordinates=...)``
    to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        bias: Whether to add a learned ``(C_out,)`` bias.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
    """A `SubmConv3d` that is normalised by the weights that each output used.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel. A pointwise kernel is not normalised.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        eps: Added to the sum under the square root.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
    """A `ConvTranspose3d` that is normalised by the weights that each output used.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``. Call it as ``layer(x, coordinates=...)``
    to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        eps: Added to the sum under the square root.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
    """A `GenerativeConvTranspose3d` that is normalised by the weights that each output used.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel.

    ``weight`` is ``(C_out, kx, ky, kz, C_in / groups)``. Call it as ``layer(x, coordinates=...)``
    to choose the output voxels yourself.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        bias: Whether to add a learned ``(C_out,)`` bias.
        eps: Added to the sum under the square root.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
    """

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
