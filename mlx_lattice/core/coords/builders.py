"""Relations between bare coordinate arrays, built afresh on each call.

The functions of `mlx_lattice.ops.relations` take tensors instead, and share convolution's cache.
"""

import math

import mlx.core as mx

from mlx_lattice.core.relations.building import find_neighbors, relate, spec_for, transposed_view
from mlx_lattice.core.relations.views import (
    KernelRelation,
    NeighborRelation,
    RelationImplicitGemmView,
)
from mlx_lattice.engine.checks import PerAxis, positive_count
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import Identity, Registry
from mlx_lattice.engine.kernel import KernelSpec, Offsets, tap_offsets

__all__ = [
    "build_generative_relation",
    "build_kernel_relation",
    "build_knn_relation",
    "build_radius_relation",
    "build_submanifold_kernel_relation",
    "build_target_kernel_relation",
    "build_target_transposed_implicit_gemm_view",
    "build_transposed_kernel_relation",
    "kernel_offsets",
]


def _identity(coords: mx.array, active_rows: mx.array | None, name: str = "coords") -> Identity:
    return Identity.of_arrays(
        Registry(), coords, 1, active_rows, Geometry.of_coords(coords, active_rows, name)
    )


def kernel_offsets(kernel_size: PerAxis, dilation: PerAxis = 1, *, ndim: int = 3) -> Offsets:
    """List the offsets of a forward kernel's taps, with the last axis fastest.

    An odd axis is centred on 0, and an even one starts at 0.

    Args:
        kernel_size: The kernel's size, as one int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
        ndim: The number of spatial axes, ``D``.

    Returns:
        ``K`` tuples of ``D`` ints, in the order of the weight's taps.
    """
    return tap_offsets(KernelSpec(kernel_size, dilation=dilation, ndim=ndim))


def build_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a forward convolution, onto the cells ``floor(coords / stride)``.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves the window towards negative coordinates. An odd kernel is already centred
            with 0.
        dilation: The spacing of the kernel's taps, in cells.
    """
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "forward")


def build_submanifold_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a submanifold convolution, whose output rows are ``coords`` itself.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
    """
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, dilation=dilation), "submanifold")


def build_transposed_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a transposed convolution, onto every cell that it reaches.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
    """
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "transposed")


def build_generative_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
) -> KernelRelation:
    """List the kernel map of a generative transposed convolution.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
    """
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride), "generative")


def build_target_kernel_relation(
    coords: mx.array,
    target_coords: mx.array,
    *,
    active_rows: mx.array | None = None,
    target_active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a forward convolution onto given output voxels.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        target_coords: ``(M, 1 + D)`` output coordinates, in the output's own cells.
        active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
            means all.
        target_active_rows: The same count for ``target_coords``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves the window towards negative coordinates. An odd kernel is already centred
            with 0.
        dilation: The spacing of the kernel's taps, in cells.
    """
    source = _identity(coords, active_rows)
    target = _identity(target_coords, target_active_rows, "target_coords")
    spec = spec_for(source, kernel_size, stride, padding, dilation)
    return relate(source, spec, "target", target)


def build_target_transposed_implicit_gemm_view(
    source_coords: mx.array,
    target_coords: mx.array,
    *,
    source_active_rows: mx.array | None,
    target_active_rows: mx.array | None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> RelationImplicitGemmView:
    """Tabulate the kernel map of a transposed convolution onto given output voxels.

    Args:
        source_coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
        target_coords: ``(M, 1 + D)`` output coordinates, in the output's own cells.
        source_active_rows: ``(1,)`` int32, how many source rows are not padding. None means all.
        target_active_rows: The same count for ``target_coords``.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.

    Returns:
        An ``(M, K)`` table of source rows, with a mask of the taps that each output has.
    """
    source = _identity(source_coords, source_active_rows, "source_coords")
    target = _identity(target_coords, target_active_rows, "target_coords")
    return transposed_view(source, spec_for(source, kernel_size, stride, padding, dilation), target)


def _sides(
    source_coords: mx.array,
    query_coords: mx.array | None,
    source_active_rows: mx.array | None,
    query_active_rows: mx.array | None,
) -> tuple[Geometry, Geometry]:
    source = Geometry.of_coords(source_coords, source_active_rows, "source_coords")
    if query_coords is None and query_active_rows is None:
        return source, source
    queries = source_coords if query_coords is None else query_coords
    return source, Geometry.of_coords(queries, query_active_rows, "query_coords")


def build_knn_relation(
    source_coords: mx.array,
    query_coords: mx.array | None = None,
    *,
    source_active_rows: mx.array | None = None,
    query_active_rows: mx.array | None = None,
    k: int,
) -> NeighborRelation:
    """Find the exact ``k`` nearest source rows to each query, within its batch item.

    Args:
        source_coords: ``(N, 1 + D)`` integer coordinates to search, the batch index first. They may
            repeat.
        query_coords: ``(Q, 1 + D)`` coordinates to search around. The default is the source.
        source_active_rows: ``(1,)`` int32, how many source rows are not padding. None means all.
        query_active_rows: The same count for the queries.
        k: The number of neighbours to find.

    Returns:
        Each query's neighbours, sorted by distance and then by row, with squared distances.
    """
    sides = _sides(source_coords, query_coords, source_active_rows, query_active_rows)
    return find_neighbors(*sides, math.inf, positive_count(k, "k"))


def build_radius_relation(
    source_coords: mx.array,
    query_coords: mx.array | None = None,
    *,
    source_active_rows: mx.array | None = None,
    query_active_rows: mx.array | None = None,
    radius: float,
    max_neighbors: int | None = None,
) -> NeighborRelation:
    """Find the source rows within a radius of each query, in its batch item.

    Args:
        source_coords: ``(N, 1 + D)`` integer coordinates to search, the batch index first. They may
            repeat.
        query_coords: ``(Q, 1 + D)`` coordinates to search around. The default is the source.
        source_active_rows: ``(1,)`` int32, how many source rows are not padding. None means all.
        query_active_rows: The same count for the queries.
        radius: The largest distance, in cells. It is inclusive.
        max_neighbors: Keep only this many of the nearest. By default all are kept.

    Returns:
        Each query's neighbours, sorted by distance and then by row, with squared distances.
    """
    sides = _sides(source_coords, query_coords, source_active_rows, query_active_rows)
    return find_neighbors(*sides, radius, max_neighbors)
