"""Operations between tensors of one key, and from dense tensors."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from mlx_lattice.compat import minkowski as compat
from mlx_lattice.torch.adapter import Operand, call, lifted
from mlx_lattice.torch.minkowski.tensors import SparseTensor, Tensor

__all__ = [
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "cat",
    "dense_coordinates",
    "mean",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "var",
]

sum, mean = lifted(compat.sum, is_linear=True), lifted(compat.mean, is_linear=True)
var = lifted(compat.var)


def cat(*sparse_tensors: Any) -> Any:
    """Concatenate the channels of tensors that have one key, given one by one or as a list."""
    tensors = sparse_tensors
    if len(tensors) == 1 and not isinstance(tensors[0], Tensor):
        (tensors,) = tensors
    if not (tensors and all(isinstance(x, Tensor) for x in tensors)):
        raise ValueError("cat takes one or more sparse tensors or fields.")
    tensors[0].hollow.require_key([x.hollow for x in tensors[1:]], "cat")
    return tensors[0].replace_feature(torch.cat([x.F for x in tensors], dim=1))


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """List the ``(N, 1 + D)`` coordinates of every cell of a ``(B, C, n₁, …, n_D)`` tensor."""
    return call(compat.dense_coordinates, [tuple(shape)])


def to_sparse(
    x: torch.Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """Make a sparse tensor of the cells of a dense one that have a non-zero channel."""
    return call(compat.to_sparse, (Operand(x if device is None else x.to(device)), format))


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: Any = None) -> SparseTensor:
    """Make a sparse tensor of every cell of a dense one."""
    return call(compat.to_sparse_all, (Operand(dense_tensor), coordinates))


class _Stack(nn.Sequential):
    combine: ClassVar[Callable[..., Any]]

    def forward(self, input: Any) -> Any:
        return type(self).combine([module(input) for module in self])


class MinkowskiStackCat(_Stack):
    """Applies several modules to the input, and concatenates the channels of their results."""

    combine = cat


class MinkowskiStackSum(_Stack):
    """Applies several modules to the input, and adds their results."""

    combine = sum


class MinkowskiStackMean(_Stack):
    """Applies several modules to the input, and averages their results."""

    combine = mean


class MinkowskiStackVar(_Stack):
    """Applies several modules to the input, and takes the biased variance across their results."""

    combine = var
