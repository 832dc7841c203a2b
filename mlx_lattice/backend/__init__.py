"""The primitives, their gradients and the routes that compute them. Not for application code.

``route`` states the kernels and picks one of ``reference``, ``cpu`` and ``metal``, which implement
them. ``primitives`` puts gradients and empty input above all three.
"""

from mlx_lattice.backend.mlx_internals import (
    guarded as guarded,
    read_back as read_back,
    settle as settle,
)
from mlx_lattice.backend.primitives.attention import attention as attention, groups_of as groups_of
from mlx_lattice.backend.primitives.channels import (
    batch_normalize as batch_normalize,
    channel_affine as channel_affine,
    channel_moments as channel_moments,
    channel_sums as channel_sums,
    standardize as standardize,
)
from mlx_lattice.backend.primitives.coordinates import (
    coarsen as coarsen,
    count_distinct as count_distinct,
    group_by as group_by,
    lookup_rows as lookup_rows,
    neighbor_table as neighbor_table,
    preferred_order as preferred_order,
    prepare as prepare,
    unique_rows as unique_rows,
)
from mlx_lattice.backend.primitives.products import (
    depthwise as depthwise,
    gather_gemm as gather_gemm,
)
from mlx_lattice.backend.primitives.segments import (
    gather_rows as gather_rows,
    mask_rows as mask_rows,
    reweighted as reweighted,
    segment_reduce as segment_reduce,
    segments_from_keys as segments_from_keys,
    segments_from_map as segments_from_map,
    segments_from_table as segments_from_table,
    transposed as transposed,
)
from mlx_lattice.backend.primitives.shortcuts import (
    by_shortcut as by_shortcut,
    concatenate as concatenate,
    permute as permute,
    split as split,
)
from mlx_lattice.backend.route import (
    backend_info as backend_info,
    current_route as current_route,
    using_route as using_route,
)
from mlx_lattice.backend.structures import (
    NO_EPILOGUE as NO_EPILOGUE,
    Epilogue as Epilogue,
    Groups as Groups,
    KernelMap as KernelMap,
    PackedWeight as PackedWeight,
    ParentLinks as ParentLinks,
    RowIndex as RowIndex,
    Scoring as Scoring,
    SearchedLinks as SearchedLinks,
    Segments as Segments,
    TableLinks as TableLinks,
    accumulator as accumulator,
)

__all__: list[str] = []
