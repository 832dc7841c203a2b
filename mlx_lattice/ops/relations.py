"""Listing kernel maps, and finding the voxels that lie near one another.

A kernel relation shows the map that convolution caches, and repeating a call gives the same object.
These functions do not compare the strides of an input and its target.
"""

import math

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.coords.builders import (
    build_generative_relation,
    build_kernel_relation,
    build_knn_relation,
    build_radius_relation,
    build_submanifold_kernel_relation,
    build_target_kernel_relation,
    build_transposed_kernel_relation,
    kernel_offsets,
)
from mlx_lattice.core.coords.manager import relation_onto
from mlx_lattice.core.relations.building import find_neighbors, spec_for
from mlx_lattice.core.relations.views import (
    KernelRelation,
    NeighborRelation,
    read_edge_count,
    used_edges,
)
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, rows_of
from mlx_lattice.engine.checks import PerAxis, checked_rows, positive_count, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import CoordinateMapKey, Identity
from mlx_lattice.engine.output_rows import target_identity

__all__ = [
    "build_generative_relation",
    "build_kernel_relation",
    "build_knn_relation",
    "build_radius_relation",
    "build_submanifold_kernel_relation",
    "build_target_kernel_relation",
    "build_transposed_kernel_relation",
    "gather_neighbor_features",
    "generative_kernel_relation",
    "kernel_offsets",
    "kernel_relation",
    "knn_relation",
    "radius_relation",
    "submanifold_kernel_relation",
    "target_kernel_relation",
    "transposed_kernel_relation",
]


def _identity(x: SparseTensor) -> Identity:
    return layout_of(x).identity


def kernel_relation(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a forward convolution or pooling of a tensor.

    Args:
        x: The input. Only its coordinates matter.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves the window towards negative coordinates. An odd kernel is already centred
            with 0.
        dilation: The spacing of the kernel's taps, in cells.
    """
    return _identity(x).manager.kernel_relation(
        x.coord_key, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    )


def submanifold_kernel_relation(
    x: SparseTensor, *, kernel_size: PerAxis = 3, dilation: PerAxis = 1
) -> KernelRelation:
    """List the kernel map of a submanifold convolution of a tensor.

    Args:
        x: The input. Only its coordinates matter.
        kernel_size: The kernel's size, as one odd int or one for each axis.
        dilation: The spacing of the kernel's taps, in cells.
    """
    return _identity(x).manager.submanifold_kernel_relation(
        x.coord_key, kernel_size=kernel_size, dilation=dilation
    )


def transposed_kernel_relation(
    x: SparseTensor,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a transposed convolution of a tensor, onto every cell it reaches.

    Args:
        x: The input. Only its coordinates matter.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
    """
    return _identity(x).manager.transposed_kernel_relation(
        x.coord_key, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    )


def generative_kernel_relation(
    x: SparseTensor, *, kernel_size: PerAxis = 2, stride: PerAxis = 2
) -> KernelRelation:
    """List the kernel map of a generative transposed convolution of a tensor.

    Args:
        x: The input. Only its coordinates matter.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution rises.
    """
    return _identity(x).manager.generative_relation(
        x.coord_key, kernel_size=kernel_size, stride=stride
    )


def target_kernel_relation(
    x: SparseTensor,
    target: Target,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """List the kernel map of a forward convolution of a tensor onto given output voxels.

    Args:
        x: The input. Only its coordinates matter.
        target: The output voxels: a tensor, a key or a coordinate array. For an array, or a tensor
            of another manager, the relation is cached only while you hold it.
        kernel_size: The kernel's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves the window towards negative coordinates. An odd kernel is already centred
            with 0.
        dilation: The spacing of the kernel's taps, in cells.
    """
    source = _identity(x)
    spec = spec_for(source, kernel_size, stride, padding, dilation)
    if isinstance(target, SparseTensor | CoordinateMapKey):
        cell = target.stride
    else:
        validate_coords(target, name="target", ndim=x.ndim)
        cell = tuple(a * b for a, b in zip(x.stride, spec.stride, strict=True))
    onto = target_identity(layout_of(x), rows_of(target), cell, "target")
    is_held = isinstance(target, CoordinateMapKey) or (
        isinstance(target, SparseTensor) and target.coord_manager is source.manager
    )
    return relation_onto(source, spec, onto, pin=not is_held)


def _sides(source: SparseTensor, query: SparseTensor | None) -> tuple[Geometry, Geometry]:
    known = layout_of(source, "source")
    asked = known if query is None else layout_of(query, "query")
    if known.stride != asked.stride:
        raise ValueError(
            f"source and query must have the same coordinate stride, got {known.stride} and "
            f"{asked.stride}; to search across levels, pass their physical_coords to "
            f"build_knn_relation or build_radius_relation."
        )
    return known.geometry, asked.geometry


def knn_relation(
    source: SparseTensor, query: SparseTensor | None = None, *, k: int
) -> NeighborRelation:
    """Find the exact ``k`` nearest voxels to each query, within its batch item.

    Args:
        source: The tensor to search.
        query: The tensor to search around, of the same stride. The default is the source, in which
            each voxel is its own nearest neighbour.
        k: The number of neighbours to find. An item with fewer voxels gives all of them.

    Returns:
        Each query's neighbours, sorted by distance and then by row, with squared distances.
    """
    return find_neighbors(*_sides(source, query), math.inf, positive_count(k, "k"))


def radius_relation(
    source: SparseTensor,
    query: SparseTensor | None = None,
    *,
    radius: float,
    max_neighbors: int | None = None,
) -> NeighborRelation:
    """Find the voxels within a radius of each query, in its batch item.

    Args:
        source: The tensor to search.
        query: The tensor to search around, of the same stride. The default is the source, in which
            each voxel is its own nearest neighbour.
        radius: The largest distance, in cells. It is inclusive.
        max_neighbors: Keep only this many of the nearest. By default all are kept.

    Returns:
        Each query's neighbours, sorted by distance and then by row, with squared distances.
    """
    return find_neighbors(*_sides(source, query), radius, max_neighbors)


@interceptable
def gather_neighbor_features(source: SparseTensor, relation: NeighborRelation) -> mx.array:
    """Gather the features of every neighbour that a search found. This is differentiable.

    Args:
        source: The tensor that was searched, with ``C`` channels.
        relation: The ``E`` edges from `knn_relation` or `radius_relation`.

    Returns:
        An ``(E, C)`` array in the order of the edges, with zeros for edges that are padding.
    """
    geometry = layout_of(source, "source").geometry
    if not isinstance(relation, NeighborRelation):
        raise ValueError(
            f"relation is a {type(relation).__name__}; pass a NeighborRelation, as knn_relation "
            f"and radius_relation return."
        )
    if relation.n_source_capacity not in (None, geometry.capacity):
        raise ValueError(
            f"relation was built for a source of {relation.n_source_capacity} rows, and source has "
            f"{geometry.capacity}; pass the tensor that was searched."
        )
    size = read_edge_count(relation.counts, relation.edge_capacity)
    rows = checked_rows(relation.edges.source_rows[:size], geometry.most_active, "source_rows")
    if size != relation.edge_capacity:
        rows = used_edges(mx.pad(rows, (0, relation.edge_capacity - rows.size)), relation.counts)
    return backend.gather_rows(source.feats, rows)
