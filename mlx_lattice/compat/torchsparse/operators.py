"""Operations between tensors."""

from collections.abc import Sequence

from mlx_lattice import ops
from mlx_lattice.compat.torchsparse.tensor import SparseTensor, as_sparse

__all__ = ["cat", "generative_add"]


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenate the channels of tensors, row by row.

    Args:
        inputs: One or more tensors with the same voxels in the same order.
    """
    if isinstance(inputs, SparseTensor) or not inputs:
        raise ValueError("inputs must be a list of at least one SparseTensor.")
    first, *others = map(as_sparse, inputs)
    return first._beside(others)


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """Add two tensors on the union of their voxels.

    Args:
        a: A sparse tensor.
        b: A sparse tensor of the same stride and number of channels.
    """
    a, b = as_sparse(a), as_sparse(b)
    return a.with_native(ops.sparse_add(a.native, b.native))
