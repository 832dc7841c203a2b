"""Voxelising, batching and initialisation. None of it starts MLX, so it works in any worker."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from mlx_lattice.compat.minkowski import utils as compat
from mlx_lattice.compat.minkowski.utils.init import kaiming_std_of
from mlx_lattice.torch.adapter import on_the_host

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "quantize",
    "quantize_label",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A collating function, whose ``device`` is where its coordinates go."""
    collate, signature = on_the_host(function, __name__), inspect.signature(function)

    @functools.wraps(collate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result, device = (
            collate(*args, **kwargs),
            signature.bind(*args, **kwargs).arguments.get("device"),
        )
        if device is None:
            return result
        if isinstance(result, torch.Tensor):
            return result.to(device)
        return result[0].to(device), *result[1:]

    return wrapper


quantize = on_the_host(compat.quantize, __name__)
quantize_label = on_the_host(compat.quantize_label, __name__)
sparse_quantize = on_the_host(compat.sparse_quantize, __name__)
unique_coordinate_map = on_the_host(compat.unique_coordinate_map, __name__)
batched_coordinates = _placed(compat.batched_coordinates)
batch_sparse_collate = _placed(compat.batch_sparse_collate)
sparse_collate = _placed(compat.sparse_collate)


class SparseCollation(compat.SparseCollation):
    """A collate function like `batch_sparse_collate`, which can limit the size of a batch."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: Any = torch.int32, device: Any = None
    ) -> None:
        super().__init__(limit_numpoints, dtype)

    __call__ = on_the_host(compat.SparseCollation.__call__, __name__)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row of integers."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    # On Arm, a negative float that is cast straight to unsigned becomes 0.
    for column in arr.astype(np.int64).astype(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's flat index in the box around all the rows."""
    cells = (arr - arr.min(axis=0)).astype(np.int64)
    return np.ravel_multi_index(tuple(cells.T), cells.max(axis=0) + 1).astype(np.uint64)


def kaiming_normal_(
    tensor: torch.Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu"
) -> torch.Tensor:
    """Fill a ``(K, C_in, C_out)`` kernel in place by He's initialisation, and return it."""
    return nn.init.normal_(tensor, std=kaiming_std_of(tuple(tensor.shape), a, mode, nonlinearity))
