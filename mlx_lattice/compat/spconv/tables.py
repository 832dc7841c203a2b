"""Modules that make or take a list of tensors."""

import functools
import operator
from typing import Any

from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.functional import sparse_add
from mlx_lattice.compat.spconv.modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives the input to each of the modules that `add` has added, and lists their results.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def add(self, module: Any) -> "ConcatTable":
        """Add a module."""
        self.add_module(str(len(list(self.named_children()))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for _, module in self.named_children()]


class JoinTable(SparseModule):
    """Concatenates the channels of a list of tensors that have the same voxels.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0]._beside(input[1:])


class AddTable(SparseModule):
    """Adds a list of tensors that have the same voxels.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    """Adds a list of tensors on the union of their voxels.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
