"""Relations between bare coordinate arrays, built afresh on each call.

The functions of the same names without ``build_`` take tensors, and share convolution's cache.
"""

import math

import mlx.core as mx

from mlx_lattice.core._geometry import Geometry
from mlx_lattice.core._relating import relate, spec_for, tap_offsets, transposed_view
from mlx_lattice.core._searching import find_neighbors
from mlx_lattice.core._support import Registry, Support
from mlx_lattice.core.relations._neighbors import positive_count
from mlx_lattice.core.relations.specs import KernelSpec, Offsets
from mlx_lattice.core.relations.views import (
    KernelRelation,
    NeighborRelation,
    RelationImplicitGemmView,
)
from mlx_lattice.core.types import PerAxis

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


def _support(coords: mx.array, active_rows: mx.array | None, name: str = "coords") -> Support:
    return Registry()._insert(coords, 1, active_rows, Geometry.of_coords(coords, active_rows, name))


def kernel_offsets(kernel_size: PerAxis, dilation: PerAxis = 1, *, ndim: int = 3) -> Offsets:
    """A forward kernel's offsets, last axis fastest. Odd axes are centred; even ones start at 0."""
    return tap_offsets(KernelSpec(kernel_size, dilation=dilation, ndim=ndim))


def build_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """The links of a forward convolution, to the cells ``floor(coords / stride)``."""
    source = _support(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "forward")


def build_submanifold_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """The links of a submanifold convolution, whose output rows are ``coords`` itself."""
    source = _support(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, dilation=dilation), "submanifold")


def build_transposed_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """The links of a transposed convolution, to every cell that it reaches."""
    source = _support(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "transposed")


def build_generative_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
) -> KernelRelation:
    """The links of a generative transposed convolution."""
    source = _support(coords, active_rows)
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
    """The links of a forward convolution whose output rows are ``target_coords``."""
    source = _support(coords, active_rows)
    target = _support(target_coords, target_active_rows, "target_coords")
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
    """The table of a transposed convolution whose output rows are ``target_coords``."""
    source = _support(source_coords, source_active_rows, "source_coords")
    target = _support(target_coords, target_active_rows, "target_coords")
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
    """`knn_relation` of bare coordinates, which may repeat."""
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
    """`radius_relation` of bare coordinates, which may repeat."""
    sides = _sides(source_coords, query_coords, source_active_rows, query_active_rows)
    return find_neighbors(*sides, radius, max_neighbors)
