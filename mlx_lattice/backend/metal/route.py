"""The route for Apple GPUs."""

from typing import Any

from mlx_lattice.backend.metal import (
    channels,
    coordinates,
    edges,
    neighbors,
    products,
    segments,
    selfcheck,
)
from mlx_lattice.backend.metal.device import device_name
from mlx_lattice.backend.route import Route


class MetalRoute(Route):
    name = "metal"

    unique_rows = staticmethod(coordinates.unique_rows)
    lookup_rows = staticmethod(coordinates.lookup_rows)
    count_distinct = staticmethod(coordinates.count_distinct)
    coarsen = staticmethod(coordinates.coarsen)
    search_table = staticmethod(coordinates.search_table)
    neighbor_table = staticmethod(coordinates.neighbor_table)
    group_by = staticmethod(coordinates.group_by)
    count_entries = staticmethod(edges.count_entries)
    list_entries = staticmethod(edges.list_entries)
    count_neighbors = staticmethod(neighbors.count_neighbors)
    nearest_neighbors = staticmethod(neighbors.nearest_neighbors)

    prepare = staticmethod(products.prepare)
    gather_gemm = staticmethod(products.gather_gemm)
    weight_gradient = staticmethod(products.weight_gradient)
    depthwise = staticmethod(products.depthwise)
    depthwise_weight_gradient = staticmethod(products.depthwise_weight_gradient)

    segment_reduce = staticmethod(segments.segment_reduce)
    segment_match = staticmethod(segments.segment_match)

    channel_affine = staticmethod(channels.channel_affine)
    channel_moments = staticmethod(channels.channel_moments)
    channel_sums = staticmethod(channels.channel_sums)
    channel_combine = staticmethod(channels.channel_combine)

    def describe(self) -> dict[str, Any]:
        return {"gpu": device_name(), "failed_shaders": sorted(selfcheck.failures())}


ROUTE = MetalRoute()
