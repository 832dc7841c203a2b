"""Convolution modules with packed weights. Gradients pass through them to the features."""

from typing import Self

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import PartlyFrozen
from mlx_lattice.core.quantized import QuantizedWeight, quantize_weight
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.kernel import KernelSpec, forward_spec
from mlx_lattice.engine.products import by_taps
from mlx_lattice.nn._layer import Forward, Generative, Layer, Submanifold, Transposed

__all__ = [
    "QuantizedConv3d",
    "QuantizedConvTranspose3d",
    "QuantizedGenerativeConvTranspose3d",
    "QuantizedSubmConv3d",
]


class _Quantized(PartlyFrozen, Layer):
    @classmethod
    def from_conv(cls, source: Layer, group_size: int | None = None, bits: int = 4) -> Self:
        """Quantise a float layer. A normalised layer stays normalised.

        Args:
            source: A float convolution of the same kind as this class, in any dimension.
            group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or
                32 if there are fewer than 64 input channels.
            bits: Bits for each weight, 4 or 8.
        """
        if (
            not isinstance(source, Layer)
            or isinstance(source, _Quantized)
            or source._family != cls._family
        ):
            raise ValueError(
                f"source is a {type(source).__name__}; {cls.__name__} needs a float {cls._family} "
                f"convolution. source.to_quantized() picks the class."
            )
        layer = cls.__new__(cls)
        options = {name: getattr(source, name) for name in ("groups", "expand", "eps")}
        layer._configure(source.in_channels, source.out_channels, source.spec, **options)
        if "bias" in source:
            layer.bias = source.bias
        layer._pack(source.weight, group_size, bits)
        return layer

    @property
    def _stored_size(self) -> tuple[int, int, int]:
        """The kernel as the three axes of a `QuantizedWeight`."""
        if self.spec.ndim == 3 and self.spec.region == "cube":
            return self.spec.size  # type: ignore[return-value]
        return self.spec.volume, 1, 1

    def _pack(self, weight: mx.array, group_size: int | None, bits: int) -> None:
        taps = by_taps(weight, self.spec)
        dense = taps.reshape(taps.shape[0], *self._stored_size, taps.shape[2])
        packed = quantize_weight(dense, group_size=group_size, bits=bits)
        self.weight, self.scales, self.biases = packed.weight, packed.scales, packed.biases
        self.group_size, self.bits = packed.group_size, packed.bits
        self.out_channels, self.in_channels = packed.out_channels, packed.in_channels * self.groups
        self.freeze()

    def always_frozen(self) -> tuple[str, ...]:
        """The packed codes, which a step of an optimiser would corrupt."""
        return ("weight",)

    def _kernel(self) -> QuantizedWeight:
        return QuantizedWeight(
            self.weight,
            self.scales,
            self.biases,
            self.group_size,
            self.bits,
            self.in_channels // self.groups,
            self.out_channels,
            self._stored_size,
            "dense_5d",
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, bits={self.bits}"


class QuantizedConv3d(_Quantized, Forward):
    """A `Conv3d` whose weight is packed to 4 or 8 bits.

    The packed parameters are ``weight``, ``scales`` and ``biases``, as in `QuantizedWeight`. All
    parameters are frozen, and gradients still reach the features. A new layer has random weights;
    for trained ones, use ``mlx.nn.quantize`` or `from_conv`.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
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
        group_size: int | None = None,
        bits: int = 4,
        expand: bool = False,
        groups: int = 1,
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)
        self._pack(self.weight, group_size, bits)


class QuantizedSubmConv3d(_Quantized, Submanifold):
    """A `SubmConv3d` whose weight is packed to 4 or 8 bits.

    The packed parameters are ``weight``, ``scales`` and ``biases``, as in `QuantizedWeight`. All
    parameters are frozen, and gradients still reach the features. A new layer has random weights;
    for trained ones, use ``mlx.nn.quantize`` or `from_conv`.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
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
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)
        self._pack(self.weight, group_size, bits)


class QuantizedConvTranspose3d(_Quantized, Transposed):
    """A `ConvTranspose3d` whose weight is packed to 4 or 8 bits.

    The packed parameters are ``weight``, ``scales`` and ``biases``, as in `QuantizedWeight`. All
    parameters are frozen, and gradients still reach the features. A new layer has random weights;
    for trained ones, use ``mlx.nn.quantize`` or `from_conv`.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        bias: Whether to add a learned ``(C_out,)`` bias.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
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
        group_size: int | None = None,
        bits: int = 4,
        expand: bool = False,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)
        self._pack(self.weight, group_size, bits)


class QuantizedGenerativeConvTranspose3d(_Quantized, Generative):
    """A `GenerativeConvTranspose3d` whose weight is packed to 4 or 8 bits.

    The packed parameters are ``weight``, ``scales`` and ``biases``, as in `QuantizedWeight`. All
    parameters are frozen, and gradients still reach the features. A new layer has random weights;
    for trained ones, use ``mlx.nn.quantize`` or `from_conv`.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        bias: Whether to add a learned ``(C_out,)`` bias.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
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
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        self._configure(in_channels, out_channels, spec, groups=groups)
        self._initialize(bias)
        self._pack(self.weight, group_size, bits)


def quantized_form(source: Layer, group_size: int | None, bits: int) -> Layer:
    """The quantised layer of the same family. These classes hold a kernel of any dimension."""
    classes = (
        QuantizedConv3d,
        QuantizedSubmConv3d,
        QuantizedConvTranspose3d,
        QuantizedGenerativeConvTranspose3d,
    )
    chosen = next(cls for cls in classes if cls._family == source._family)
    return chosen.from_conv(source, group_size, bits)
