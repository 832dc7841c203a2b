"""Operations between tensors of one key, and to and from dense arrays."""

import functools
import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from mlx_lattice import ops
from mlx_lattice.compat import nn
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.minkowski.base import MinkowskiTensor
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.minkowski.tensors import SparseTensor, TensorField, as_sparse
from mlx_lattice.compat.nn.rows import call_dense
from mlx_lattice.engine.checks import check_fits

__all__ = [
    "MinkowskiLinear",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "cat",
    "dense_coordinates",
    "mean",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "var",
]


def _of_one_key(arguments: Sequence[Any], name: str) -> list[Any]:
    is_list = len(arguments) == 1 and type(arguments[0]) in (list, tuple)
    tensors = list(arguments[0] if is_list else arguments)
    if not tensors:
        raise ValueError(f"{name} needs at least one tensor.")
    first = tensors[0] if isinstance(tensors[0], TensorField) else as_sparse(tensors[0])
    others = [first._adopted(x) for x in tensors[1:]]
    first.require_key(others, name)
    return [first, *others]


def cat(*sparse_tensors: Any) -> Any:
    """Concatenate the channels of tensors that have the same voxels.

    Args:
        *sparse_tensors: Tensors or fields with one coordinate map key, one by one or as a list.
    """
    first, *others = _of_one_key(sparse_tensors, "cat")
    return first._beside(others)


def sum(*sparse_tensors: Any) -> Any:
    """Add the features of tensors that have the same voxels.

    Args:
        *sparse_tensors: Tensors or fields with one coordinate map key, one by one or as a list.
    """
    return functools.reduce(operator.add, _of_one_key(sparse_tensors, "sum"))


def mean(*sparse_tensors: Any) -> Any:
    """Average the features of tensors that have the same voxels.

    Args:
        *sparse_tensors: Tensors or fields with one coordinate map key, one by one or as a list.
    """
    tensors = _of_one_key(sparse_tensors, "mean")
    return sum(tensors) / len(tensors)


def var(*sparse_tensors: Any) -> Any:
    """Take the biased variance across tensors that have the same voxels.

    Args:
        *sparse_tensors: Tensors or fields with one coordinate map key, one by one or as a list.
    """
    tensors = _of_one_key(sparse_tensors, "var")
    centre = mean(tensors)
    return mean([(x - centre) ** 2 for x in tensors])


def dense_coordinates(shape: Sequence[int]) -> mx.array:
    """List the ``(N, 1 + D)`` coordinates of every cell of a dense array.

    Args:
        shape: The array's shape, ``(B, C, n₁, …, n_D)``.
    """
    if len(shape) < 3:
        raise ValueError(f"shape is {tuple(shape)}; pass (B, C) and at least one spatial size.")
    cells = prod(map(int, (shape[0], *shape[2:])))
    check_fits(f"shape {tuple(shape)}", cells, 8 * len(shape), "use a smaller array")
    grid = np.indices((shape[0], *shape[2:]), np.int32)
    return mx.array(np.ascontiguousarray(grid.reshape(len(grid), -1).T))


def to_sparse(
    x: Any, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """Make a sparse tensor of the cells of a dense array that have a non-zero channel.

    Args:
        x: The array, with the batch axis first.
        format: Its axes, such as ``"BXXC"``. The default is ``"BCX…X"``.
        coordinates: Has no effect, as in MinkowskiEngine.
        device: Has no effect.
    """
    dense = as_array(x, "x")
    axes = format or "BC" + "X" * (dense.ndim - 2)
    if dense.ndim < 3 or axes[0] != "B" or sorted(axes) != ["B", "C", *"X" * (dense.ndim - 2)]:
        raise ValueError(
            f"format is {axes!r} for an array of shape {dense.shape}; give B, then one C and an X "
            f"for each of at least one spatial axis."
        )
    found = ops.from_dense(mx.moveaxis(dense, axes.index("C"), -1))
    return SparseTensor(found.feats, found.coords)


def to_sparse_all(dense_tensor: Any, coordinates: Any = None) -> SparseTensor:
    """Make a sparse tensor of every cell of a dense array.

    Args:
        dense_tensor: A ``(B, C, n₁, …, n_D)`` array.
        coordinates: The cells' coordinates. The default is `dense_coordinates` of its shape.
    """
    dense = as_array(dense_tensor, "dense_tensor")
    coords = dense_coordinates(dense.shape) if coordinates is None else coordinates
    return SparseTensor(mx.moveaxis(dense, 1, -1).flatten(0, -2), coords)


class MinkowskiLinear(MinkowskiModuleBase):
    """A linear layer on the features. It holds a `mlx_lattice.compat.nn.Linear` as ``linear``.

    Args:
        in_features: The number of input channels, ``C_in``.
        out_features: The number of output channels, ``C_out``.
        bias: Whether to add a learned bias.
    """

    _fuses = True

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Any) -> Any:
        return call_dense(self.linear, input)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Makes a sparse tensor of a field, or of a dense ``(B, C, n₁, …, n_D)`` array.

    An array keeps all its cells, unless ``remove_zeros`` is set and ``coordinates`` is given. That
    is what MinkowskiEngine computes, and so what its networks were trained on.

    Args:
        remove_zeros: Whether to drop the cells whose channels are all 0.
        coordinates: The coordinates of all the array's cells, as in `to_sparse_all`.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: Any = None) -> None:
        super().__init__()
        self._configure(remove_zeros=remove_zeros, coordinates=coordinates)

    def forward(self, input: Any) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """Turns a sparse tensor into a dense array, as `SparseTensor.dense` does.

    Args:
        shape: The array's shape, ``(B, C, n₁, …, n_D)``. The default is just large enough.
    """

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self._configure(shape=shape)

    def forward(self, input: SparseTensor) -> mx.array:
        return as_sparse(input).dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """Returns the ``(N, C)`` features of a tensor or a field."""

    def forward(self, x: MinkowskiTensor) -> mx.array:
        return x.F


class _Stack(nn.Sequential):
    _combine: ClassVar[Callable[..., Any]]

    def forward(self, input: Any) -> Any:
        return type(self)._combine([module(input) for module in self])


class MinkowskiStackCat(_Stack):
    """Applies several modules to the input, and concatenates the channels of their results.

    Args:
        *args: The modules. Their results need one coordinate map key.
    """

    _combine = cat


class MinkowskiStackSum(_Stack):
    """Applies several modules to the input, and adds their results.

    Args:
        *args: The modules. Their results need one coordinate map key.
    """

    _combine = sum


class MinkowskiStackMean(_Stack):
    """Applies several modules to the input, and averages their results.

    Args:
        *args: The modules. Their results need one coordinate map key.
    """

    _combine = mean


class MinkowskiStackVar(_Stack):
    """Applies several modules to the input, and takes the biased variance across their results.

    Args:
        *args: The modules. Their results need one coordinate map key.
    """

    _combine = var
