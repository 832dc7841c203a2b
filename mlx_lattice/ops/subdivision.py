"""Splitting cells into their children, and packing children into channels.

A cell has ``K = prod(factor)`` children, numbered with the first axis fastest, as occupancy bits
are: child ``x % 2 + 2·(y % 2) + 4·(z % 2)`` for a factor of 2 in three dimensions.
"""

import functools
from math import prod

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import ParentLinks
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, rows_of, wrap
from mlx_lattice.engine.checks import PerAxis, check_fits, per_axis, require_array
from mlx_lattice.engine.children import child_offsets, chosen_children
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import CoordinateMapKey
from mlx_lattice.engine.joins import rows_in
from mlx_lattice.engine.kernel import Family, KernelSpec, window_of
from mlx_lattice.engine.layout import Layout
from mlx_lattice.engine.output_rows import link, output_stride, target_identity

__all__ = ["channel_to_space", "child_mask", "occupancy_mask", "space_to_channel", "subdivide"]


@functools.lru_cache(maxsize=64)
def _children_spec(factor: tuple[int, ...]) -> KernelSpec:
    window_of(KernelSpec(factor, ndim=len(factor))).check_volume()
    return KernelSpec(stride=factor, ndim=len(factor), region=child_offsets(factor).tolist())


def _spec(layout: Layout, factor: PerAxis) -> KernelSpec:
    """The kernel whose taps are a cell's children."""
    spec = _children_spec(per_axis(factor, layout.ndim, name="factor", minimum=1))
    what = f"Splitting {layout.geometry.capacity:,} rows into {spec.volume:,} children each"
    check_fits(what, layout.geometry.capacity * spec.volume, 1, "use a smaller factor")
    return spec


def _children(
    layout: Layout,
    spec: KernelSpec,
    mask: mx.array | None,
    coordinates: Target | None,
    family: Family,
) -> tuple[Layout, ParentLinks]:
    """The layout of the chosen children, with each one's parent row and number."""
    if mask is None:
        result, kernel_map = link(layout, spec, family, rows_of(coordinates))
        if isinstance(kernel_map.links, ParentLinks):
            return result, kernel_map.links
        table = backend.neighbor_table(kernel_map)
        numbers = ((table >= 0) * mx.arange(spec.volume, dtype=mx.int32)).sum(axis=1)
        return result, ParentLinks(table.max(axis=1) if table.size else numbers, numbers)
    if coordinates is not None:
        raise ValueError("mask and coordinates both choose the children; pass only one of them.")
    stride = output_stride(layout.stride, spec, family)
    shape = (layout.geometry.capacity, spec.volume)
    require_array(mask, "mask")
    if mask.shape != shape or mask.dtype != mx.bool_:
        raise ValueError(
            f"mask must be boolean with shape {shape}, one value for each child of each row, such "
            f"as logits > 0; got {mask.dtype} with shape {mask.shape}."
        )
    layout.geometry.require_distinct()
    children = chosen_children(layout.geometry, mask, spec.stride)
    return layout.derived(children.geometry, stride), ParentLinks(
        children.parents, children.numbers
    )


@interceptable
def subdivide(
    x: SparseTensor,
    mask: mx.array | None = None,
    *,
    factor: PerAxis = 2,
    coordinates: Target | None = None,
) -> SparseTensor:
    """Upsample by splitting each voxel into its children, which copy its features.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest.

    Args:
        x: A sparse tensor of ``N`` rows, whose stride ``factor`` divides.
        mask: ``(N, K)`` bool, the children to keep. The others are never made. The default is all.
        factor: The number of children along each axis.
        coordinates: The output voxels, in place of a mask: a tensor, a key or a coordinate array.
            One that has no parent gets zeros.

    Returns:
        A tensor of stride ``x.stride / factor``, with the children in the order of their parents.
    """
    layout = layout_of(x)
    result, links = _children(layout, _spec(layout, factor), mask, coordinates, "generative")
    return wrap(result, backend.gather_rows(x.feats, links.parents))


@interceptable
def space_to_channel(x: SparseTensor, *, factor: PerAxis = 2) -> SparseTensor:
    """Downsample without loss, by packing the features of each cell's children side by side.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest.

    Args:
        x: A sparse tensor with ``C`` channels.
        factor: The number of children along each axis.

    Returns:
        A tensor of stride ``x.stride · factor``, on the voxels that pooling would give. Of its
        ``K·C`` channels, child ``k`` has those from ``k·C`` on, which are 0 if it is absent.
    """
    layout = layout_of(x)
    spec = _spec(layout, factor)
    result, kernel_map = link(layout, spec, "forward")
    packed = backend.gather_rows(x.feats, backend.neighbor_table(kernel_map).flatten())
    return wrap(result, packed.reshape(kernel_map.n_out, spec.volume * x.channels))


@interceptable
def channel_to_space(
    x: SparseTensor,
    mask: mx.array | None = None,
    *,
    factor: PerAxis = 2,
    coordinates: Target | None = None,
    expand: bool = False,
) -> SparseTensor:
    """Upsample by dealing each voxel's channels out to its children, undoing `space_to_channel`.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest. Like a transposed
    convolution, this returns to the voxels that ``x`` was downsampled from. If there are none, it
    makes every child.

    Args:
        x: A sparse tensor of ``N`` rows and ``K·C`` channels, whose stride ``factor`` divides.
        mask: ``(N, K)`` bool, to choose the children yourself.
        factor: The number of children along each axis.
        coordinates: The output voxels, in place of a mask: a tensor, a key or a coordinate array.
            One that has no parent gets zeros.
        expand: Make every child, even if ``x`` was downsampled.

    Returns:
        A tensor with ``C`` channels and stride ``x.stride / factor``.
    """
    layout = layout_of(x)
    spec = _spec(layout, factor)
    if x.channels % spec.volume:
        raise ValueError(
            f"x has {x.channels} channels, which the {spec.volume} children of factor "
            f"{spec.stride} cannot share equally; give it a multiple of {spec.volume}."
        )
    family: Family = "generative" if expand else "transposed"
    result, (parents, numbers) = _children(layout, spec, mask, coordinates, family)
    slots = mx.where(parents < 0, -1, parents * spec.volume + numbers)
    by_child = x.feats.reshape(x.capacity * spec.volume, x.channels // spec.volume)
    return wrap(result, backend.gather_rows(by_child, slots))


def _occupied(layout: Layout, target: Target, stride: tuple[int, ...]) -> Geometry:
    """The cells of size ``stride`` that hold a row of ``target``."""
    is_strided = isinstance(target, SparseTensor | CoordinateMapKey)
    finest = target.stride if is_strided else stride  # type: ignore[union-attr]
    if len(finest) != len(stride) or any(a % b for a, b in zip(stride, finest, strict=True)):
        raise ValueError(
            f"target has stride {finest}, which must divide the stride {stride} of the cells "
            f"asked about (x has stride {layout.stride}); pass a target at least that fine."
        )
    geometry = target_identity(layout, rows_of(target), finest, "target").geometry
    ratio = tuple(a // b for a, b in zip(stride, finest, strict=True))
    return geometry if prod(ratio) == 1 else geometry.coarsened(ratio)


def occupancy_mask(x: SparseTensor, target: Target) -> mx.array:
    """Find which voxels of a decoder's tensor hold a voxel of the target shape.

    The result is both the label for the decoder's prediction and the mask for pruning in training.

    Args:
        x: A sparse tensor of ``N`` rows.
        target: A tensor or key of the same stride or a finer one, or coordinates in the cells of
            ``x``.

    Returns:
        ``(N,)`` bool, false in padding, as `prune_mask` takes it.
    """
    layout = layout_of(x)
    return rows_in(_occupied(layout, target, layout.stride), layout.geometry) >= 0


def child_mask(x: SparseTensor, target: Target, *, factor: PerAxis = 2) -> mx.array:
    """Find which children of each voxel hold a voxel of the target shape.

    A cell has ``K = factor^D`` children, numbered with the first axis fastest.

    Args:
        x: A sparse tensor of ``N`` rows, whose stride ``factor`` divides.
        target: A tensor or key at least as fine as the children, or coordinates in their cells.
        factor: The number of children along each axis.

    Returns:
        ``(N, K)`` bool, false in padding, as `subdivide` and `channel_to_space` take it.
    """
    layout = layout_of(x)
    spec = _spec(layout, factor)
    occupied = _occupied(layout, target, output_stride(layout.stride, spec, "generative"))
    return backend.neighbor_table(occupied.map_to(layout.geometry, window_of(spec))) >= 0
