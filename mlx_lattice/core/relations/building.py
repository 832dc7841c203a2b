"""Making the records of `views` from what the engine computes. They never hold an `Identity`."""

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.relations.views import (
    KernelRelation,
    NeighborRelation,
    RelationImplicitGemmView,
    RelationKind,
)
from mlx_lattice.engine.checks import PerAxis, positive_count
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.kernel import (
    KernelSpec,
    make_spec,
    require_centered,
    tap_offsets,
    window_of,
)
from mlx_lattice.engine.neighbors import nearest_rows, reach_of
from mlx_lattice.engine.tables import masked_view, table_of


def spec_for(
    source: Identity,
    size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> KernelSpec:
    return make_spec(size, stride, padding, dilation, source.geometry.ndim, "cube")


def relate(
    source: Identity, spec: KernelSpec, kind: RelationKind, target: Identity | None = None
) -> KernelRelation:
    """The relation over the map that a convolution of this kind uses."""
    goes_up = kind in ("transposed", "generative")
    rows, window = source.geometry, window_of(spec, transposed=goes_up)
    if kind == "submanifold":
        require_centered(spec)
        target = source
    if target is None:
        result = rows.generated(window) if goes_up else rows.coarsened(spec.stride)
        coords, active_rows = result.exported(source.coords.dtype)
        backend.settle(coords)
    else:
        result, (coords, active_rows) = target.geometry, target.arrays()
        rows.require_ndim(result, "coords", "the target")
    source_coords, source_active_rows = source.arrays()
    return KernelRelation._of_map(
        result.map_to(rows, window).T if goes_up else rows.map_to(result, window),
        result.exported()[1],
        rows.may_pad or result.may_pad,
        kernel_offsets=tap_offsets(spec, transposed=goes_up),
        out_coords=coords,
        source_coords=source_coords,
        source_active_rows=source_active_rows,
        target_coords=coords,
        target_active_rows=active_rows,
        stride=spec.stride,
        padding=spec.padding,
        kind=kind,
    )


def transposed_view(
    source: Identity, spec: KernelSpec, target: Identity
) -> RelationImplicitGemmView:
    """The table of a transposed kernel from ``source`` to the rows of ``target``."""
    source.geometry.require_ndim(target.geometry, "source_coords", "the target")
    kernel_map = target.geometry.map_to(source.geometry, window_of(spec, transposed=True))
    return RelationImplicitGemmView(*masked_view(table_of(kernel_map.T)))


def find_neighbors(
    source: Geometry, queries: Geometry, radius: float, limit: int | None
) -> NeighborRelation:
    """Up to ``limit`` sources within ``radius`` of each query."""
    limit = None if limit is None else positive_count(limit, "max_neighbors")
    reach = reach_of(radius, source.ndim)
    offsets, neighbors = nearest_rows(source, queries, reach, limit)
    relation = NeighborRelation(
        *neighbors,
        row_offsets=offsets,
        counts=mx.concatenate([offsets[-1:], queries.exported()[1]]),
        n_query_capacity=queries.capacity,
        n_source_capacity=source.capacity,
        max_neighbors=limit,
    )
    vars(relation)["_ball"] = (source.ndim, reach)
    backend.settle(neighbors, relation.counts)
    return relation
