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
    """The tensor whose features are ``fn(input.feats, *args, **kwargs)``."""
    return on_features(input, lambda feats: fn(feats, *args, **kwargs))
