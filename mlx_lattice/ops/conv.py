"""Sparse convolutions. The ``_nd`` forms take any number of spatial axes."""

from typing import Any

import mlx.core as mx

from mlx_lattice.core.quantized import AnyWeight, taps_of
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, result_of, rows_of, step_of
from mlx_lattice.engine.checks import PerAxis, require_eps, require_float
from mlx_lattice.engine.fusion import Known, Product, Step
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.kernel import Family, KernelSpec, Region, forward_spec, make_spec
from mlx_lattice.engine.output_rows import link, output_stride
from mlx_lattice.engine.products import channel_vector, check_weight, grouped, normalized

__all__ = [
    "conv3d",
    "conv_nd",
    "conv_transpose3d",
    "conv_transpose_nd",
    "generative_conv_transpose3d",
    "generative_conv_transpose_nd",
    "normalized_conv_transpose3d",
    "normalized_generative_conv_transpose3d",
    "normalized_subm_conv3d",
    "subm_conv3d",
    "subm_conv_nd",
]


@interceptable
def convolve(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    family: Family,
    *,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    eps: float | None = None,
) -> SparseTensor:
    """The one convolution that every function and module calls; ``eps`` normalises it."""
    layout = layout_of(x)
    output_stride(layout.stride, spec, family)
    source = step_of(x)
    require_float(source)
    taps = taps_of(weight, spec)
    check_weight(taps, spec, source.shape[1], groups)
    bias = channel_vector(bias, taps.shape[0], "bias", source.dtype)
    if eps is not None:
        require_eps(eps)
    target = None if coordinates is None else rows_of(coordinates)
    if spec.is_pointwise and coordinates is None and family in ("forward", "submanifold"):
        layout.geometry.require_distinct()
        result, kernel_map, eps = layout, None, None
    else:
        result, kernel_map = link(layout, spec, family, target, expand=expand)
    step: Step
    if eps is not None:
        step = Known(normalized(source.value(), taps, kernel_map, bias, groups, eps))
    elif groups > 1:
        step = Known(grouped(source.value(), taps, kernel_map, bias, groups))
    else:
        step = Product(source, taps, kernel_map, bias)
    return result_of(result, step)


def _convolve(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    family: Family,
    **options: Any,
) -> SparseTensor:
    layout = layout_of(x)
    if isinstance(weight, mx.array) and weight.dtype != x.dtype:
        # A kernel that does not suit the tensor is the first thing to hear of.
        output_stride(layout.stride, spec, family)
        raise ValueError(
            f"weight has dtype {weight.dtype} and the features have {x.dtype}; they must match. "
            f"Cast one, or use a module, which casts its parameters."
        )
    return convolve(x, weight, bias, spec, family, **options)


def conv_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    region: Region = "cube",
    shift: PerAxis = 0,
) -> SparseTensor:
    """Convolve a sparse tensor of any dimension, and optionally downsample it.

    Through tap ``t``, output cell ``o`` reads input cell ``o·stride + (t − c)·dilation − p``,
    where ``c`` centres an odd size and is 0 for an even one, and ``p`` is ``padding + shift``.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, k₁, …, k_D, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`. A 1-D cube takes the first shape, and a cross
            or a table of offsets the second.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the kernel's taps, in cells.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride · stride``. It has a new coordinate
        identity even at stride 1, unless the kernel is pointwise.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift, layout_of(x).ndim, region)
    return _convolve(
        x, weight, bias, spec, "forward", coordinates=coordinates, expand=expand, groups=groups
    )


def subm_conv_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Apply a submanifold convolution, whose output has the input's voxels, in any dimension.

    The kernel is centred on each voxel, and absent neighbours count as 0.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, k₁, …, k_D, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`. A 1-D cube takes the first shape, and a cross
            or a table of offsets the second.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's odd size on each axis. It is never read from the weight.
        dilation: The spacing of the kernel's taps, in cells.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.

    Returns:
        A tensor with ``C_out`` channels that shares the coordinates and cached kernel maps of
        ``x``.
    """
    spec = make_spec(kernel_size, 1, 0, dilation, layout_of(x).ndim, region)
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups)


def conv_transpose_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Upsample a sparse tensor of any dimension by a transposed convolution.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t·dilation − padding``. If
    the input was downsampled by this stride, the result returns to the voxels from before that,
    like spconv's inverse convolution. Otherwise it has every cell that the kernel reaches.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, k₁, …, k_D, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`. A 1-D cube takes the first shape, and a cross
            or a table of offsets the second.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, layout_of(x).ndim, region)
    return _convolve(
        x, weight, bias, spec, "transposed", coordinates=coordinates, expand=expand, groups=groups
    )


def generative_conv_transpose_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    coordinates: Target | None = None,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Upsample by a transposed convolution that creates new voxels, in any dimension.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t``. The result has every
    cell that the kernel reaches, in the order in which they are first reached.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, k₁, …, k_D, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`. A 1-D cube takes the first shape, and a cross
            or a table of offsets the second.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, 0, 1, layout_of(x).ndim, region)
    return _convolve(x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups)


def conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    shift: PerAxis = 0,
) -> SparseTensor:
    """Convolve a 3-D sparse tensor, and optionally downsample it.

    Through tap ``t``, output cell ``o`` reads input cell ``o·stride + (t − c)·dilation − p``,
    where ``c`` centres an odd size and is 0 for an even one, and ``p`` is ``padding + shift``.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the kernel's taps, in cells.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride · stride``. It has a new coordinate
        identity even at stride 1, unless the kernel is pointwise.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift)
    return _convolve(
        x, weight, bias, spec, "forward", coordinates=coordinates, expand=expand, groups=groups
    )


def subm_conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> SparseTensor:
    """Apply a 3-D submanifold convolution, whose output has the input's voxels.

    The kernel is centred on each voxel, and absent neighbours count as 0.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's odd size on each axis. It is never read from the weight.
        dilation: The spacing of the kernel's taps, in cells.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels that shares the coordinates and cached kernel maps of
        ``x``.
    """
    spec = make_spec(kernel_size, 1, 0, dilation, 3, "cube")
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups)


def conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """Upsample a 3-D sparse tensor by a transposed convolution.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t·dilation − padding``. If
    the input was downsampled by this stride, the result returns to the voxels from before that,
    like spconv's inverse convolution. Otherwise it has every cell that the kernel reaches.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return _convolve(
        x, weight, bias, spec, "transposed", coordinates=coordinates, expand=expand, groups=groups
    )


def generative_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """Upsample a 3-D sparse tensor by a transposed convolution that creates new voxels.

    Through tap ``t``, input cell ``i`` adds to output cell ``i·stride + t``. The result has every
    cell that the kernel reaches, in the order in which they are first reached.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, 0, 1, 3, "cube")
    return _convolve(x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups)


def normalized_subm_conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    eps: float = 1e-08,
    groups: int = 1,
) -> SparseTensor:
    """Apply a submanifold convolution, normalised by the weights that each output used.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel. A pointwise kernel is not normalised.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's odd size on each axis. It is never read from the weight.
        dilation: The spacing of the kernel's taps, in cells.
        eps: Added to the sum under the square root.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels that shares the coordinates and cached kernel maps of
        ``x``.
    """
    spec = make_spec(kernel_size, 1, 0, dilation, 3, "cube")
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups, eps=eps)


def normalized_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    eps: float = 1e-08,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """Upsample as `conv_transpose3d` does, normalised by the weights that each output used.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        eps: Added to the sum under the square root.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Always give an output to every cell that the kernel reaches.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return _convolve(
        x,
        weight,
        bias,
        spec,
        "transposed",
        coordinates=coordinates,
        expand=expand,
        groups=groups,
        eps=eps,
    )


def normalized_generative_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    eps: float = 1e-08,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """Upsample onto new voxels as `generative_conv_transpose3d` does, and normalise the result.

    Before the bias is added, each output is divided by ``sqrt(Σ W² + eps)``, summed over the input
    channels and over the taps that found a voxel.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: ``(C_out, kx, ky, kz, C_in / groups)`` or ``(K, C_in / groups, C_out)`` in the
            features' dtype, or a `QuantizedWeight`.
        bias: A ``(C_out,)`` vector to add, or None.
        kernel_size: The kernel's size on each axis. It is never read from the weight.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        eps: Added to the sum under the square root.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        groups: The number of channel groups to convolve apart. ``C_in`` makes it depthwise.

    Returns:
        A tensor with ``C_out`` channels and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, 0, 1, 3, "cube")
    return _convolve(
        x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups, eps=eps
    )
