"""Adding tensors whose rows differ."""

from mlx_lattice.compat.spconv import functional
from mlx_lattice.torch.adapter import lifted

__all__ = ["sparse_add", "sparse_add_hash_based"]

sparse_add = sparse_add_hash_based = lifted(functional.sparse_add, is_linear=True)
