"""Building tensors, selecting their rows, and arithmetic between them."""

from mlx_lattice.core.coords.alignment import build_sparse_alignment
from mlx_lattice.ops._algebra import (
    align_sparse,
    cat,
    gather_aligned_features,
    reindex_sparse,
    replace_feature,
    sparse_add,
    sparse_binary,
    sparse_binary_op,
    sparse_cat_aligned,
    sparse_maximum,
    sparse_minimum,
    sparse_mul,
    sparse_sub,
    union,
)
from mlx_lattice.ops._construction import (
    batched_coordinates,
    from_dense,
    sparse_collate,
    sparse_collate_with_labels,
    sparse_from_coordinates,
    to_dense,
)
from mlx_lattice.ops._selection import crop, prune, prune_mask, topk_rows

__all__ = [
    "align_sparse",
    "batched_coordinates",
    "build_sparse_alignment",
    "cat",
    "crop",
    "from_dense",
    "gather_aligned_features",
    "prune",
    "prune_mask",
    "reindex_sparse",
    "replace_feature",
    "sparse_add",
    "sparse_binary",
    "sparse_binary_op",
    "sparse_cat_aligned",
    "sparse_collate",
    "sparse_collate_with_labels",
    "sparse_from_coordinates",
    "sparse_maximum",
    "sparse_minimum",
    "sparse_mul",
    "sparse_sub",
    "to_dense",
    "topk_rows",
    "union",
]
