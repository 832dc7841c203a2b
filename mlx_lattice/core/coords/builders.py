"""Relations between bare coordinate arrays, built afresh on each call.

The functions of the same names without ``build_`` take tensors, and share convolution's cache.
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
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "forward")


def build_submanifold_kernel_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
) -> KernelRelation:
    """The links of a submanifold convolution, whose output rows are ``coords`` itself."""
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
    """The links of a transposed convolution, to every cell that it reaches."""
    source = _identity(coords, active_rows)
    return relate(source, spec_for(source, kernel_size, stride, padding, dilation), "transposed")


def build_generative_relation(
    coords: mx.array,
    active_rows: mx.array | None = None,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
) -> KernelRelation:
    """The links of a generative transposed convolution."""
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
    """The links of a forward convolution whose output rows are ``target_coords``."""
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
    """The table of a transposed convolution whose output rows are ``target_coords``."""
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
