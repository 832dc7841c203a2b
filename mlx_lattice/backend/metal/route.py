"""The route for Apple GPUs."""

from typing import Any

from mlx_lattice.backend.metal import (
    attention as attend,
    channels,
    coordinates,
    edges,
    neighbors,
    segments,
    selfcheck,
)
from mlx_lattice.backend.metal.device import current_gpu
from mlx_lattice.backend.metal.matrix_unit import matrix_unit
from mlx_lattice.backend.metal.products import convolution, depthwise, weight_gradient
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

    prepare = staticmethod(convolution.prepare)
    gather_gemm = staticmethod(convolution.gather_gemm)
    weight_gradient = staticmethod(weight_gradient.weight_gradient)
    depthwise_weight_gradient = staticmethod(depthwise.depthwise_weight_gradient)
    depthwise = staticmethod(depthwise.depthwise)

    segment_reduce = staticmethod(segments.segment_reduce)
    segment_match = staticmethod(segments.segment_match)

    attention = staticmethod(attend.attention)
    attention_forward = staticmethod(attend.attention_forward)
    attention_gradient = staticmethod(attend.attention_gradient)

    channel_affine = staticmethod(channels.channel_affine)
    channel_moments = staticmethod(channels.channel_moments)
    channel_sums = staticmethod(channels.channel_sums)
    channel_combine = staticmethod(channels.channel_combine)
    batch_norm_gradient = staticmethod(channels.batch_norm_gradient)

    def describe(self) -> dict[str, Any]:
        gpu = current_gpu()
        return {
            "gpu": gpu.name,
            "architecture": gpu.architecture,
            "matrix_unit": matrix_unit(),
            "failed_shaders": sorted(selfcheck.failures()),
        }


ROUTE = MetalRoute()
