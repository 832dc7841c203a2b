"""Containers, and dense layers on a sparse tensor."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice.compat import nn
from mlx_lattice.compat.nn.rows import call_dense
from mlx_lattice.compat.spconv.core import SparseConvTensor

__all__ = [
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """The base of modules to which `SparseSequential` gives the whole tensor, not its features.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: Any) -> bool:
    """Whether `SparseSequential` gives a module the whole tensor, and not just its features.

    Args:
        module: Any module or function.
    """
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


class SparseSequential(nn.Sequential, SparseModule):
    """Calls its modules in turn. One that is not a `SparseModule` is applied to the features.

    Layers that follow one another run fused, as in `mlx_lattice.compat.nn.Sequential`.

    Args:
        *args: The modules one by one, or a single dict of them by name.
        **kwargs: More modules, by name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args)
        for name, module in kwargs.items():
            self.add(module, name)

    def add(self, module: mlx.nn.Module, name: str | None = None) -> None:
        """Add a module at the end."""
        if name in self:
            raise ValueError(f"name is {name!r}, which another module has; choose a new one.")
        self.append(module) if name is None else self.add_module(name, module)

    def _part(self, children: list[tuple[str, Any]]) -> Any:
        return SparseSequential(dict(children))

    def _run(self, modules: Iterable[Any], input: Any) -> Any:
        for module in modules:
            is_dense = isinstance(input, SparseConvTensor) and not is_spconv_module(module)
            # MLX's own batch norm would store NaN as the statistics of no rows.
            if is_dense and not len(input) and isinstance(module, mlx.nn.BatchNorm):
                continue
            input = call_dense(module, input) if is_dense else module(input)
        return input


class SparseBatchNorm(nn.BatchNorm1d):
    """`mlx_lattice.compat.nn.BatchNorm1d` of the features, with the same arguments."""


class SparseReLU(nn.ReLU):
    """`mlx_lattice.compat.nn.ReLU` of the features, with the same arguments."""


class SparseIdentity(nn.Identity):
    """Returns its input."""


class ToDense(SparseModule):
    """Turns a sparse tensor into a dense ``(B, C, n₁, …, n_D)`` array.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def forward(self, x: SparseConvTensor) -> mx.array:
        return x.dense()


class RemoveGrid(SparseModule):
    """Returns its input, since a tensor here has no grid to free.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x
