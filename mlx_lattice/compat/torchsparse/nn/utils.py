"""Lifting a function of features to a sparse tensor."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_lattice.compat.nn.rows import on_features
from mlx_lattice.compat.torchsparse.tensor import SparseTensor

__all__ = ["fapply"]


def fapply(
    input: SparseTensor, fn: Callable[..., mx.array], *args: Any, **kwargs: Any
) -> SparseTensor:
    """Apply a function to the features of a sparse tensor, and keep its coordinates.

    Args:
        input: A sparse tensor.
        fn: Takes the ``(N, C)`` features, and returns ``N`` rows.
        *args: More arguments for ``fn``.
        **kwargs: Keyword arguments for ``fn``.
    """
    return on_features(input, lambda feats: fn(feats, *args, **kwargs))
