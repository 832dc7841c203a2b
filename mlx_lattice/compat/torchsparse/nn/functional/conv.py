"""The convolution."""

import functools
import warnings
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util.checkpoints import is_array
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.nn.convolution import convolved
from mlx_lattice.compat.output_rows import Box, back_onto, extent, onto, reached_within
from mlx_lattice.compat.torchsparse.nn.functional.conv_config import (
    DOWNSAMPLE_MODES,
    KMAP_MODES,
    ConvConfig,
    get_default_conv_config,
    get_global_conv_config,
)
from mlx_lattice.compat.torchsparse.tensor import Descent, Range, SparseTensor, as_sparse
from mlx_lattice.convert.taps import torchsparse_cells
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, PerAxis, per_axis, require_choice
from mlx_lattice.engine.kernel import Family, KernelSpec
from mlx_lattice.engine.output_rows import output_stride

Axes = tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _spec(size: Axes, stride: Axes, padding: Axes | None = None, sign: int = 1) -> KernelSpec:
    """Taps in TorchSparse's order, which start at ``-padding`` or else are centred."""
    shift = [(k - 1) // 2 for k in size] if padding is None else padding
    if prod(size) == 1 and not any(shift):
        return KernelSpec(1, stride)
    return KernelSpec(1, stride, region=sign * (torchsparse_cells(size) - np.array(shift)))


def _floor(x: SparseTensor) -> Axes:
    """Coordinates stop at 0, unless the input's do not."""
    return (0 if min(extent(layout_of(x.native).geometry)[0][1:]) >= 0 else INT32_MIN,) * 3


def _strided(x: SparseTensor, size: Axes, stride: Axes, padding: Axes, config: Any) -> Any:
    """A strided layer's kernel, its output's rows as ``coordinates``, and their range."""
    mode, rounding = (config.get(name, default) for name, default in vars(ConvConfig()).items())
    require_choice(mode, KMAP_MODES, "kmap_mode")
    require_choice(rounding, DOWNSAMPLE_MODES, "downsample_mode")
    layout, padded = layout_of(x.native), _spec(size, stride, padding)
    axes = list(zip(size, stride, padding, strict=True))

    def last_cells(highest: Any) -> Axes:
        return tuple((n + 2 * p - k + 1) // s for n, (k, s, p) in zip(highest, axes, strict=True))

    limits: Range = None
    if x.spatial_range is not None:
        batch, *shape = x.spatial_range
        limits = (batch, *(n + 1 for n in last_cells(n - 1 for n in shape)))
    spec = _spec(size, stride) if mode == "hashmap" else padded
    if mode == "hashmap" and (rounding == "minkowski" or all(s in (1, k) for k, s, _ in axes)):
        return spec, None, limits
    lengths = x.spatial_range[1:] if x.spatial_range else stride
    if all((k, p, n % s) == (s, 0, 0) for n, (k, s, p) in zip(lengths, axes, strict=True)):
        return spec, None, limits
    if limits is not None:
        box: Box = ((0, 0, 0), tuple(n - 1 for n in limits[1:]))
    else:
        box = (_floor(x), last_cells(extent(layout.geometry)[1][1:]))
    return spec, onto(layout, reached_within(layout, padded, "forward", box)), limits


def _generated(x: SparseTensor, size: Axes, stride: Axes) -> Any:
    """The cells ``stride·c + offset``, each of which then reads the inputs at its own offsets."""
    layout, limits, highest = layout_of(x.native), x.spatial_range, (INT32_MAX,) * 3
    if limits is not None:
        limits = (limits[0], *(n * s for n, s in zip(limits[1:], stride, strict=True)))
        highest = tuple(n - 1 for n in limits[1:])  # type: ignore[assignment]
    target = reached_within(layout, _spec(size, stride), "transposed", (_floor(x), highest))
    return _spec(size, stride, sign=-1), onto(layout, target), limits


def _returned(x: SparseTensor, size: Axes, stride: Axes) -> Any:
    layout = layout_of(x.native)
    fine = output_stride(layout.stride, _spec(size, stride), "transposed")
    descent = x._caches.get((fine, size, stride))
    if descent is None:
        raise ValueError(
            f"A transposed layer returns to the input of a layer with kernel_size {size} and "
            f"stride {stride}, and this tensor has passed none at stride {fine}. Hand _caches on "
            f"to a tensor that you rebuild, or pass generative=True."
        )
    return descent.spec, back_onto(layout, descent.source), descent.spatial_range


def conv3d(
    input: SparseTensor,
    weight: Any,
    kernel_size: PerAxis,
    bias: mx.array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """Convolve a sparse tensor, as the `Conv3d` layer does.

    Args:
        input: A sparse tensor with ``C_in`` channels.
        weight: ``(K, C_in, C_out)``, or ``(C_in, C_out)`` for one tap.
        kernel_size: The kernel's size, as one int or one for each axis.
        bias: A ``(C_out,)`` vector to add, or None.
        stride: At 1 the output has the input's voxels. Otherwise the coordinates are divided by it,
            or multiplied if ``transposed``.
        padding: Moves a strided window towards negative coordinates.
        dilation: Has no effect, as in TorchSparse. A value other than 1 gives a warning.
        config: A `ConvConfig`, in place of the global one.
        transposed: Upsample, back onto the input of the earlier layer of this size and stride.
        generative: With ``transposed``, create new voxels instead.
        training: Has no effect.
    """
    x = as_sparse(input)
    size = per_axis(kernel_size, 3, name="kernel_size", minimum=1)
    steps = per_axis(stride, 3, name="stride", minimum=1)
    if set(per_axis(dilation, 3, name="dilation", minimum=1)) != {1}:
        warnings.warn(
            "dilation has no effect, as in TorchSparse, so that its weights give the same results; "
            "mlx_lattice.nn.SubmConv3d dilates.",
            stacklevel=2,
        )
    family: Family = "transposed" if transposed else "forward"
    spec, target, limits = _spec(size, steps), None, x.spatial_range
    if spec.is_pointwise or (set(steps) == {1} and not transposed):
        family = "submanifold"
    elif transposed and set(steps) == {1} and not generative:
        target = onto(layout_of(x.native), layout_of(x.native))
    elif transposed:
        spec, target, limits = (_generated if generative else _returned)(x, size, steps)
    else:
        pads = per_axis(padding, 3, name="padding", minimum=0)
        settings = config or get_global_conv_config() or get_default_conv_config()
        spec, target, limits = _strided(x, size, steps, pads, settings)
    weight = as_array(weight, "weight") if is_array(weight) else weight
    bias = None if bias is None else as_array(bias, "bias")
    taps = weight.T if isinstance(weight, mx.array) and weight.ndim == 2 else weight
    result = convolved(x.native, taps, bias, spec, family, coordinates=target)
    if family == "submanifold":
        return x._of(x._context, result)
    caches = dict(x._caches)
    if family == "forward":
        caches[x.stride, size, steps] = Descent(layout_of(x.native), x.spatial_range, spec)
    return x._moved(result, limits, caches)
