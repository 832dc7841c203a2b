"""Voxelising and batching. None of it starts MLX, so it works in any worker."""

from collections.abc import Sequence
from typing import Any

import torch

from mlx_lattice.compat.torchsparse.utils import collate, make_ntuple, sparse_quantize
from mlx_lattice.torch.adapter import on_the_host
from mlx_lattice.torch.torchsparse.tensor import SparseTensor

__all__ = ["make_ntuple", "make_tensor", "sparse_collate", "sparse_collate_fn", "sparse_quantize"]


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """A tuple as a tensor."""
    return torch.tensor(x, dtype=dtype, device=device)


def _collated(feats: torch.Tensor, coords: torch.Tensor, stride: Any) -> SparseTensor:
    batch = SparseTensor(feats, coords, stride)
    batch._caches.is_batch_first = True
    return batch


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Join samples into one batch, with each one's list position as its batch index."""
    return on_the_host(collate.collated_as, __name__)(_collated, inputs)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Join a data loader's samples into one batch, key by key."""
    return on_the_host(collate.collated_by_key, __name__)(SparseTensor, sparse_collate, inputs)
