"""Modules that make or take a list of tensors."""

from typing import Any, Self

import torch
from torch import nn

from mlx_lattice.torch.spconv.core import SparseConvTensor
from mlx_lattice.torch.spconv.functional import sparse_add
from mlx_lattice.torch.spconv.modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives the input to each of the modules that `add` has added, and lists their results."""

    def add(self, module: nn.Module) -> Self:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class JoinTable(SparseModule):
    """Concatenates the channels of a list of tensors that have the same voxels."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat([x.features for x in input], dim=1))


class AddTable(SparseModule):
    """Adds a list of tensors that have the same voxels."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sum(input[1:], input[0])


class AddTableMisaligned(SparseModule):
    """Adds a list of tensors on the union of their voxels."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
