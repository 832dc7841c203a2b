"""Modules that make or take a list of tensors."""

import functools
import operator
from typing import Any

from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.functional import sparse_add
from mlx_lattice.compat.spconv.modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives the input to each of its modules, and lists their results."""

    def add(self, module: Any) -> "ConcatTable":
        """Add a module."""
        self.add_module(str(len(list(self.named_children()))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for _, module in self.named_children()]


class JoinTable(SparseModule):
    """Puts the channels of tensors with the same rows side by side."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0]._beside(input[1:])


class AddTable(SparseModule):
    """Adds tensors with the same rows."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    """Adds tensors on the union of their rows."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
