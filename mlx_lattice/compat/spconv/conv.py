"""Convolutions. ``weight`` is ``(C_out, k₁, …, k_D, C_in)``, as in spconv 2.2 and later."""

from math import prod
from typing import Any

import mlx.core as mx

from mlx_lattice.compat.nn.convolution import Packable, convolved, uniform
from mlx_lattice.compat.nn.functional import linear
from mlx_lattice.compat.output_rows import back_onto, restrided
from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.irregular import (
    distinct,
    distinct_layout,
    has_repeats,
    overhangs,
    repeated,
    submanifold,
)
from mlx_lattice.compat.spconv.windows import ConvAlgo, WindowLayer
from mlx_lattice.core.tensor import SparseTensor, layout_of
from mlx_lattice.engine.checks import PerAxis, require_sizes
from mlx_lattice.engine.kernel import Family, KernelSpec

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


def _coarse(x: SparseConvTensor, fine_stride: tuple[int, ...], spec: KernelSpec) -> SparseTensor:
    """The input under the stride from which ``spec`` leads up to ``fine_stride``."""
    stride = tuple(a * b for a, b in zip(fine_stride, spec.stride, strict=True))
    return restrided(distinct(x.native, "sum"), stride)


class SparseConvolution(WindowLayer, Packable):
    """The base of the convolutions. `SparseConv3d` describes the arguments."""

    transposed = inverse = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, indice_key, name)
        if groups != 1:
            raise ValueError(f"groups is {groups}; spconv has none. mlx_lattice.nn.Conv3d has.")
        volume = prod(self.kernel_size)
        require_sizes(volume, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels, self.groups = int(in_channels), int(out_channels), 1
        self.conv1x1 = volume == 1 and (self.subm or set(self.stride) == {1})
        if self.conv1x1 and not self.subm and any(self.padding):
            raise ValueError(f"padding is {padding}; with size 1 and stride 1 it must be 0.")
        self.bias = mx.zeros((self.out_channels,)) if bias else None
        self.reset_parameters()

    @property
    def fan(self) -> int:
        """The parameters start uniform within ``±1 / sqrt(fan)``."""
        return self.in_channels * prod(self.kernel_size)

    def reset_parameters(self) -> None:
        """Draw the parameters again."""
        self.weight = uniform((self.out_channels, *self.kernel_size, self.in_channels), self.fan)
        if self.bias is not None:
            self.bias = uniform(self.bias.shape, self.fan)

    def _float_weight(self) -> mx.array:
        writes, reads = self.weight.shape[0], self.weight.shape[-1]
        if self.conv1x1:
            # spconv multiplies by this buffer as it lies in memory.
            return self.weight.reshape(reads, writes).T
        if self.ndim == 3 or (self.ndim == 1 and self._spec.region == "cube"):
            return self.weight
        return self.weight.reshape(writes, -1, reads).transpose(1, 2, 0)

    def _packable_weight(self) -> mx.array:
        weight = self._float_weight()
        return weight[:, :, None, None] if weight is self.weight and self.ndim == 1 else weight

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._require_input(input)
        if not (self.subm or self.conv1x1):
            return self._move(input)
        x, shape = input.native, input._context.shape
        is_irregular = has_repeats(layout_of(x))
        if self.conv1x1 and is_irregular:
            return linear(input, self._weight(), self.bias)
        if not self.conv1x1 and (is_irregular or overhangs(layout_of(x), shape)):
            box = (input.batch_size, *shape)
            result = submanifold(x, self._weight(), self.bias, self._spec, box)
        else:
            result = convolved(x, self._weight(), self.bias, self._spec, "submanifold")
        if self.conv1x1:
            return input._of(input._context, result)
        return self._result(input, result, shape, "submanifold")

    def _move(self, x: SparseConvTensor) -> SparseConvTensor:
        family: Family = "transposed" if self.transposed else "forward"
        operand = distinct(x.native, "sum")
        if self.transposed:
            fine = tuple(max(a // b, 1) for a, b in zip(x.native.stride, self.stride, strict=True))
            operand = _coarse(x, fine, self._spec)
        shape, target = self._destination(layout_of(operand), x.spatial_shape, family)
        result = convolved(
            operand, self._weight(), self.bias, self._spec, family, coordinates=target
        )
        return self._result(x, result, shape, family)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"


class _Inverse(SparseConvolution):
    inverse = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key, name=name
        )

    def _move(self, x: SparseConvTensor) -> SparseConvTensor:
        data = x.find_indice_pair(self.indice_key)
        if data is None or data.family != "forward":
            usable = [key for key, each in x.indice_dict.items() if each.family == "forward"]
            raise ValueError(
                f"indice_key is {self.indice_key!r}, but the input has passed no SparseConv or "
                f"pooling layer with that key; it has {usable}."
            )
        if list(data.spec.size) != self.kernel_size:
            raise ValueError(
                f"kernel_size is {self.kernel_size}, and the layer with indice_key "
                f"{self.indice_key!r} has {list(data.spec.size)}; they must be the same."
            )
        operand = _coarse(x, data.source.stride, data.spec)
        target = back_onto(layout_of(operand), distinct_layout(data.source))
        result = convolved(
            operand, self._weight(), self.bias, data.spec, "transposed", coordinates=target
        )
        return x._moved(repeated(result, data.source), data.shape, dict(x.indice_dict))


class SparseConv3d(SparseConvolution):
    """A sparse convolution: ``y[o] = Σ x[stride·o − padding + dilation·j] · W[j]``.

    The output has every cell of the new box whose window holds an input. ``weight`` is
    ``(C_out, k₁, k₂, k₃, C_in)``, as in spconv 2.2 and later.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: The number of cells added on both sides of the box.
        dilation: The spacing of the kernel's taps, in cells.
        groups: It must be 1, as in spconv.
        bias: Whether to add a learned bias.
        indice_key: The name under which an inverse convolution finds this layer.
        algo: Accepted, with no effect on results.
        fp32_accum: Has no effect, since sums are always taken in float32.
        record_voxel_count: Has no effect.
        large_kernel_fast_algo: Has no effect.
        name: A label for the layer, which is kept as ``name``.
    """

    ndim = 3


class SparseConv2d(SparseConvolution):
    """`SparseConv3d` in 2 dimensions."""

    ndim = 2


class SparseConv1d(SparseConvolution):
    """`SparseConv3d` in 1 dimension."""

    ndim = 1


class SparseConv4d(SparseConvolution):
    """`SparseConv3d` in 4 dimensions."""

    ndim = 4


class SubMConv3d(SparseConvolution):
    """A submanifold convolution: a centred kernel, whose output has the input's voxels.

    ``weight`` is ``(C_out, k₁, k₂, k₃, C_in)``, as in spconv 2.2 and later.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        stride: Has no effect, as in spconv.
        padding: Has no effect, as in spconv.
        dilation: The spacing of the kernel's taps, in cells.
        groups: It must be 1, as in spconv.
        bias: Whether to add a learned bias.
        indice_key: The name of the layer's entry in ``indice_dict``. Kernel maps are shared with or
            without it.
        algo: Accepted, with no effect on results.
        fp32_accum: Has no effect, since sums are always taken in float32.
        record_voxel_count: Has no effect.
        large_kernel_fast_algo: Has no effect.
        name: A label for the layer, which is kept as ``name``.
    """

    ndim = 3
    subm = True


class SubMConv2d(SparseConvolution):
    """`SubMConv3d` in 2 dimensions."""

    ndim = 2
    subm = True


class SubMConv1d(SparseConvolution):
    """`SubMConv3d` in 1 dimension."""

    ndim = 1
    subm = True


class SubMConv4d(SparseConvolution):
    """`SubMConv3d` in 4 dimensions."""

    ndim = 4
    subm = True


class SparseConvTranspose3d(SparseConvolution):
    """A transposed convolution: ``y[stride·i − padding + dilation·j] += x[i] · W[j]``.

    The output has every cell that is reached, in a box of size
    ``(n − 1)·stride − 2·padding + kernel_size``. ``weight`` is ``(C_out, k₁, k₂, k₃, C_in)``, as in
    spconv 2.2 and later.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
        padding: The number of cells taken off both sides of the output's box.
        dilation: The spacing of the kernel's taps, in cells.
        groups: It must be 1, as in spconv.
        bias: Whether to add a learned bias.
        indice_key: The name of the layer's entry in ``indice_dict``.
        algo: Accepted, with no effect on results.
        fp32_accum: Has no effect, since sums are always taken in float32.
        record_voxel_count: Has no effect.
        large_kernel_fast_algo: Has no effect.
        name: A label for the layer, which is kept as ``name``.
    """

    ndim = 3
    transposed = True


class SparseConvTranspose2d(SparseConvolution):
    """`SparseConvTranspose3d` in 2 dimensions."""

    ndim = 2
    transposed = True


class SparseConvTranspose1d(SparseConvolution):
    """`SparseConvTranspose3d` in 1 dimension."""

    ndim = 1
    transposed = True


class SparseConvTranspose4d(SparseConvolution):
    """`SparseConvTranspose3d` in 4 dimensions."""

    ndim = 4
    transposed = True


class SparseInverseConv3d(_Inverse):
    """Upsamples back onto the voxels and the box that an earlier layer read.

    It takes its stride, padding and dilation from that layer.

    Args:
        in_channels: The number of input channels, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: The kernel's size, which must be that of the earlier layer.
        indice_key: The ``indice_key`` of that layer, a `SparseConv3d` or a pooling layer.
        bias: Whether to add a learned bias.
        algo: Accepted, with no effect on results.
        fp32_accum: Has no effect, since sums are always taken in float32.
        large_kernel_fast_algo: Has no effect.
        name: A label for the layer, which is kept as ``name``.
    """

    ndim = 3


class SparseInverseConv2d(_Inverse):
    """`SparseInverseConv3d` in 2 dimensions."""

    ndim = 2


class SparseInverseConv1d(_Inverse):
    """`SparseInverseConv3d` in 1 dimension."""

    ndim = 1


class SparseInverseConv4d(_Inverse):
    """`SparseInverseConv3d` in 4 dimensions."""

    ndim = 4
