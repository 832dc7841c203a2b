"""Pooling and upsampling. The ``_nd`` forms take any number of spatial axes."""

from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap, Segments
from mlx_lattice.backend.structures import Reduction
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, rows_of, wrap
from mlx_lattice.engine.checks import PerAxis, check_fits, per_axis, require_choice, require_float
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.kernel import KernelSpec, Region, make_spec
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
) -> SparseTensor:
    """Reduce each window, with the geometry and arguments of `conv_nd`.

    ``avg`` divides by the number of rows present, and an empty window gives 0. Tied maxima share
    the gradient. A kernel equal to the stride needs no neighbour search, in any dimension.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, layout_of(x).ndim, region)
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
) -> SparseTensor:
    """`pool_nd` in three dimensions."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return pool_window(x, mode, spec, "forward", None, expand)


def sum_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
) -> SparseTensor:
    """`pool3d` with ``mode="sum"``."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return pool_window(x, "sum", spec, "forward", None, expand)


def max_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
) -> SparseTensor:
    """`pool3d` with ``mode="max"``."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return pool_window(x, "max", spec, "forward", None, expand)


def avg_pool3d(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = False,
) -> SparseTensor:
    """`pool3d` with ``mode="avg"``."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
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
    """Upsample with the links of `conv_transpose_nd`: each output reduces the inputs that reach it.

    The result has the rows of ``target``, or else every cell that is reached.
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
    """`pool_transpose_nd` in three dimensions, averaging."""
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
    """Upsample multilinearly, dividing by the weight of the inputs that are present.

    Input ``i`` sits at ``i·stride``. The result has the rows of ``target``, or else every cell
    closer than ``stride`` to an input on each axis.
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
    """`linear_upsample_nd` in three dimensions."""
    return linear_upsample_nd(x, target, stride=per_axis(stride, 3, name="stride", minimum=1))


def _empty_items(geometry: Geometry, batch_size: int) -> list[int]:
    offsets = backend.read_back(geometry.batch_segments(batch_size).offsets)
    return [] if offsets is None else np.flatnonzero(np.diff(offsets) == 0).tolist()


@interceptable
def global_pool(
    x: SparseTensor, *, mode: PoolMode = "sum", batch_size: int | None = None
) -> mx.array:
    """Reduce each batch item's rows to one, giving a dense ``(B, C)`` array.

    ``B`` is ``batch_size``, or else ``len(x.batch_counts)``; rows of other batches are ignored. An
    empty item gives zeros for ``sum`` and ``avg``, and is an error for ``max``.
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
    check_fits("batch_size", size, 4 + x.channels * x.dtype.size, "pass the number of items")
    layout.geometry.require_distinct()
    if mode == "max" and (not size or layout.geometry.cached(_empty_items, size)):
        raise ValueError(
            f"Global max pooling has no value for empty batches, and of {size} items these are "
            f"empty: {layout.geometry.cached(_empty_items, size)}; drop them, or use sum or avg."
        )
    return backend.segment_reduce(x.feats, layout.geometry.batch_segments(size), reduction)


def global_sum_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """`global_pool` with ``mode="sum"``."""
    return global_pool(x, mode="sum", batch_size=batch_size)


def global_avg_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """`global_pool` with ``mode="avg"``."""
    return global_pool(x, mode="avg", batch_size=batch_size)


def global_max_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """`global_pool` with ``mode="max"``."""
    return global_pool(x, mode="max", batch_size=batch_size)
