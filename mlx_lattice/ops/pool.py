"""Pooling and upsampling. The ``_nd`` forms take any number of spatial axes."""

from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap, Segments
from mlx_lattice.backend.structures import Reduction
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, rows_of, wrap
from mlx_lattice.engine.checks import (
    PerAxis,
    per_axis,
    require_batch_fits,
    require_choice,
    require_float,
)
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.kernel import KernelSpec, Region, forward_spec, make_spec
from mlx_lattice.engine.output_rows import link

__all__ = [
    "avg_pool3d",
    "global_avg_pool",
    "global_max_pool",
    "global_pool",
    "global_sum_pool",
    "linear_upsample_nd",
    "max_pool3d",
    "pool3d",
    "pool_nd",
    "pool_transpose3d",
    "pool_transpose_nd",
    "sum_pool3d",
    "trilinear_upsample3d",
]

PoolMode = Literal["sum", "max", "avg"]


def reduction_of(mode: PoolMode) -> Reduction:
    require_choice(mode, ("sum", "max", "avg"), "mode")
    return "mean" if mode == "avg" else mode


@interceptable
def pool_window(
    x: SparseTensor,
    mode: PoolMode,
    spec: KernelSpec,
    family: Literal["forward", "transposed"],
    target: Target | None = None,
    expand: bool = False,
) -> SparseTensor:
    """The one pooling that every local function and module calls."""
    layout, reduction = layout_of(x), reduction_of(mode)
    require_float(x)
    # Unlike a convolution, a transposed pool never returns to earlier rows unasked.
    expand = expand or family == "transposed"
    name = "coordinates" if family == "forward" else "target"
    result, kernel_map = link(
        layout, spec, family, rows_of(target), expand=expand, target_name=name
    )
    return wrap(
        result, backend.segment_reduce(x.feats, backend.segments_from_map(kernel_map), reduction)
    )


def pool_nd(
    x: SparseTensor,
    *,
    mode: PoolMode = "sum",
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    region: Region = "cube",
    shift: PerAxis = 0,
) -> SparseTensor:
    """Reduce the voxels in each window to one, in any dimension.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An average divides by the number of voxels present, and tied
    maxima share the gradient. An empty window gives 0. A size equal to the stride needs no
    neighbour search.

    Args:
        x: A sparse tensor with float features.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        coordinates: The output voxels, if you want to choose them: a tensor, a key or a coordinate
            array, at the output's stride.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift, layout_of(x).ndim, region)
    return pool_window(x, mode, spec, "forward", coordinates, expand)


def pool3d(
    x: SparseTensor,
    *,
    mode: PoolMode = "sum",
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
    shift: PerAxis = 0,
) -> SparseTensor:
    """Reduce the voxels in each window of a 3-D sparse tensor to one.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An average divides by the number of voxels present, and tied
    maxima share the gradient. An empty window gives 0.

    Args:
        x: A sparse tensor with float features.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift)
    return pool_window(x, mode, spec, "forward", None, expand)


def sum_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
    shift: PerAxis = 0,
) -> SparseTensor:
    """Sum the voxels in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``.

    Args:
        x: A sparse tensor with float features.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift)
    return pool_window(x, "sum", spec, "forward", None, expand)


def max_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
    shift: PerAxis = 0,
) -> SparseTensor:
    """Take the maximum of the voxels in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. Tied maxima share the gradient, and an empty window gives 0.

    Args:
        x: A sparse tensor with float features.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift)
    return pool_window(x, "max", spec, "forward", None, expand)


def avg_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
    shift: PerAxis = 0,
) -> SparseTensor:
    """Average the voxels that are present in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An empty window gives 0.

    Args:
        x: A sparse tensor with float features.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    spec = forward_spec(kernel_size, stride, padding, dilation, shift)
    return pool_window(x, "avg", spec, "forward", None, expand)


def pool_transpose_nd(
    x: SparseTensor,
    target: Target | None = None,
    *,
    mode: PoolMode = "avg",
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Upsample in any dimension, by reducing the inputs whose windows reach each output.

    Through tap ``t``, input cell ``i`` reaches output cell ``i·stride + t·dilation − padding``. An
    output that no input reaches is 0.

    Args:
        x: A sparse tensor with float features.
        target: The output voxels: a tensor, a key or a coordinate array, at the output's stride.
            The default is every cell that is reached.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the window's cells.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, layout_of(x).ndim, region)
    return pool_window(x, mode, spec, "transposed", target)


def pool_transpose3d(
    x: SparseTensor,
    target: Target | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> SparseTensor:
    """Upsample a 3-D sparse tensor, by averaging the inputs whose windows reach each output.

    Through tap ``t``, input cell ``i`` reaches output cell ``i·stride + t·dilation − padding``. An
    output that no input reaches is 0.

    Args:
        x: A sparse tensor with float features.
        target: The output voxels: a tensor, a key or a coordinate array, at the output's stride.
            The default is every cell that is reached.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the window's cells.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride / stride``.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return pool_window(x, "avg", spec, "transposed", target)


def _tent_segments(kernel_map: KernelMap, stride: tuple[int, ...]) -> Segments:
    tent = np.ones(())
    for step in stride:
        tent = np.multiply.outer(tent, 1 - np.abs(np.arange(1 - step, step)) / step)
    table = backend.neighbor_table(kernel_map)
    weights = mx.broadcast_to(mx.array(tent.ravel(), mx.float32), table.shape)
    return backend.segments_from_table(table, kernel_map.n_in, weights)


@interceptable
def linear_upsample_nd(
    x: SparseTensor, target: Target | None = None, *, stride: PerAxis = 2
) -> SparseTensor:
    """Upsample a sparse tensor of any dimension by linear interpolation.

    Input cell ``i`` sits at output cell ``i·stride``. Each output is divided by the total weight of
    the inputs that are present, and is 0 if there are none.

    Args:
        x: A sparse tensor with float features.
        target: The output voxels: a tensor, a key or a coordinate array, at the output's stride.
            The default is every cell that is closer than ``stride`` to an input on each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride / stride``.
    """
    layout = layout_of(x)
    require_float(x)
    steps = per_axis(stride, x.ndim, name="stride", minimum=1)
    spec = KernelSpec([2 * s - 1 for s in steps], steps, [s - 1 for s in steps], ndim=x.ndim)
    result, kernel_map = link(
        layout, spec, "transposed", rows_of(target), expand=True, target_name="target"
    )
    return wrap(
        result, backend.segment_reduce(x.feats, kernel_map.cached(_tent_segments, steps), "mean")
    )


def trilinear_upsample3d(
    x: SparseTensor, target: Target | None = None, *, stride: PerAxis = 2
) -> SparseTensor:
    """Upsample a 3-D sparse tensor by trilinear interpolation.

    Input cell ``i`` sits at output cell ``i·stride``. Each output is divided by the total weight of
    the inputs that are present, and is 0 if there are none.

    Args:
        x: A sparse tensor with float features.
        target: The output voxels: a tensor, a key or a coordinate array, at the output's stride.
            The default is every cell that is closer than ``stride`` to an input on each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride / stride``.
    """
    return linear_upsample_nd(x, target, stride=per_axis(stride, 3, name="stride", minimum=1))


def _empty_items(geometry: Geometry, batch_size: int) -> list[int]:
    offsets = backend.read_back(geometry.batch_segments(batch_size).offsets)
    return [] if offsets is None else np.flatnonzero(np.diff(offsets) == 0).tolist()


@interceptable
def global_pool(
    x: SparseTensor, *, mode: PoolMode = "sum", batch_size: int | None = None
) -> mx.array:
    """Reduce all the voxels of each batch item to one row.

    Args:
        x: A sparse tensor with ``C`` channels.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        batch_size: The number of items ``B``. The default is ``len(x.batch_counts)``, and one of
            the two is needed. Rows of later items are ignored.

    Returns:
        A ``(B, C)`` array. An empty item gives zeros for a sum or an average, and is an error for a
        maximum.
    """
    layout, reduction = layout_of(x), reduction_of(mode)
    require_float(x)
    size = layout.declared_batch_size if batch_size is None else batch_size
    if size is None:
        raise ValueError(
            "Global pooling needs the batch size, and x has no batch_counts. sparse_collate and "
            "voxelize set them; otherwise pass batch_counts to SparseTensor, or batch_size here."
        )
    if not isinstance(size, int | np.integer) or size < 0:
        raise ValueError(f"batch_size is {size!r}; it must be a non-negative int.")
    size = int(size)
    require_batch_fits(size, 64 + x.channels * x.dtype.size)
    layout.geometry.require_distinct()
    if mode == "max" and (not size or layout.geometry.cached(_empty_items, size)):
        raise ValueError(
            f"Global max pooling has no value for empty batches, and of {size} items these are "
            f"empty: {layout.geometry.cached(_empty_items, size)}; drop them, or use sum or avg."
        )
    items = layout.geometry.batch_segments(size)
    pooled = backend.segment_reduce(x.feats, items, reduction)
    if mode == "max" and items.traced:
        is_empty = items.offsets[1:] == items.offsets[:-1]
        return backend.guarded(
            pooled, is_empty, "Global max pooling has no value for empty batches."
        )
    return pooled


def global_sum_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """Sum all the voxels of each batch item.

    Args:
        x: A sparse tensor with ``C`` channels.
        batch_size: The number of items ``B``. The default is ``len(x.batch_counts)``, and one of
            the two is needed. Rows of later items are ignored.

    Returns:
        A ``(B, C)`` array, with zeros for an empty item.
    """
    return global_pool(x, mode="sum", batch_size=batch_size)


def global_avg_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """Average all the voxels of each batch item.

    Args:
        x: A sparse tensor with ``C`` channels.
        batch_size: The number of items ``B``. The default is ``len(x.batch_counts)``, and one of
            the two is needed. Rows of later items are ignored.

    Returns:
        A ``(B, C)`` array, with zeros for an empty item.
    """
    return global_pool(x, mode="avg", batch_size=batch_size)


def global_max_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """Take the maximum over all the voxels of each batch item.

    Args:
        x: A sparse tensor with ``C`` channels.
        batch_size: The number of items ``B``. The default is ``len(x.batch_counts)``, and one of
            the two is needed. Rows of later items are ignored.

    Returns:
        A ``(B, C)`` array. An empty item is an error.
    """
    return global_pool(x, mode="max", batch_size=batch_size)
