"""Adding tensors whose rows differ."""

from mlx_lattice import ops
from mlx_lattice.compat.output_rows import restrided
from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.irregular import distinct, has_repeats
from mlx_lattice.core.tensor import layout_of

__all__ = ["sparse_add", "sparse_add_hash_based"]


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Add tensors on the union of their voxels.

    Args:
        *tens: Tensors with the same box, batch size and number of channels.
    """
    boxes = {(x.batch_size, *x.spatial_shape) for x in tens}
    if len(boxes) != 1:
        raise ValueError(f"The tensors have the boxes {sorted(boxes)}; they need the same one.")
    largest = max(tens, key=len)
    ordered = [largest, *(x for place, x in enumerate(tens) if place != tens.index(largest))]
    total = ops.union(
        [restrided(distinct(x.native, "sum"), largest.native.stride) for x in ordered]
    )
    if total.capacity == len(largest) and not has_repeats(layout_of(largest.native)):
        return largest.replace_feature(total.feats)
    return largest._moved(total, largest._context.shape, {})


sparse_add_hash_based = sparse_add
