"""Running a function of rows on an array or on any of the libraries' tensors."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.nn.module import Module
from mlx_lattice.compat.tensor import Tensor
from mlx_lattice.core import SparseTensor
from mlx_lattice.ops import replace_feature


def on_rows(input: Any, function: Callable[[Any], Any], inplace: bool = False) -> Any:
    """Apply a function that takes a native tensor or an array. Only a tensor changes in place."""
    if not isinstance(input, Tensor):
        return function(input if isinstance(input, SparseTensor) else as_array(input, "input"))
    result = input._mapped(function)
    if inplace:
        input._become(result)
    return result


def on_features(input: Any, function: Callable[[mx.array], mx.array], inplace: bool = False) -> Any:
    """`on_rows` for a function of arrays alone."""

    def lifted(x: Any) -> Any:
        return function(x) if isinstance(x, mx.array) else replace_feature(x, function(x.feats))

    return on_rows(input, lifted, inplace=inplace)


def as_matrix(x: Any, axis: int, function: Callable[[Any], Any]) -> Any:
    """Apply a function of ``(N, C)`` rows to an array of any rank whose channels are ``axis``."""
    if not isinstance(x, mx.array) or x.ndim == 2:
        return function(x)
    last = mx.moveaxis(x, axis, -1)
    result = function(last.reshape(-1, last.shape[-1]))
    return mx.moveaxis(result.reshape(*last.shape[:-1], result.shape[1]), -1, axis)


class RowLayer(Module):
    """A dense layer that also takes a sparse tensor. `Sequential` fuses it with its neighbours."""

    _fuses = True

    def forward(self, input: Any) -> Any:
        return self._apply(input)

    def _apply(self, input: Any) -> Any:
        raise NotImplementedError


def call_dense(module: Callable[[Any], Any], input: Any) -> Any:
    """Apply a layer that was written for arrays to the features of ``input``."""
    is_ours = isinstance(module, RowLayer) and type(module).forward is RowLayer.forward
    return module(input) if is_ours else on_features(input, module)
