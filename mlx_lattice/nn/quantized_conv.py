"""Convolution modules with packed weights. Gradients pass through them to the features."""

from typing import Self

import mlx.core as mx

from mlx_lattice.core.quantized import QuantizedWeight, quantize_weight
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.kernel import KernelSpec
from mlx_lattice.engine.products import by_taps
from mlx_lattice.nn._layer import Forward, Generative, Layer, Submanifold, Transposed

__all__ = [
    "QuantizedConv3d",
    "QuantizedConvTranspose3d",
    "QuantizedGenerativeConvTranspose3d",
    "QuantizedSubmConv3d",
]


class _Quantized(Layer):
    @classmethod
    def from_conv(cls, source: Layer, group_size: int | None = None, bits: int = 4) -> Self:
        """Quantise a float layer of the same family. A normalised one stays normalised."""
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
    """`Conv3d` with a frozen, packed weight."""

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
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(in_channels, out_channels, spec, groups=groups, expand=expand)
        self._initialize(bias)
        self._pack(self.weight, group_size, bits)


class QuantizedSubmConv3d(_Quantized, Submanifold):
    """`SubmConv3d` with a frozen, packed weight."""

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
    """`ConvTranspose3d` with a frozen, packed weight."""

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
    """`GenerativeConvTranspose3d` with a frozen, packed weight."""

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
