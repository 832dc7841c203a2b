"""Containers, and dense layers on a sparse tensor."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mlx_lattice.torch.spconv.core import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """The base of modules to which `SparseSequential` gives the whole tensor, not its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: Any) -> bool:
    """Whether `SparseSequential` gives a module the whole tensor, and not just its features."""
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Do nothing. spconv names layers for its CUDA profiler."""


class SparseSequential(SparseModule):
    """Calls its modules in turn. One that is not a `SparseModule` is applied to the features."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Add a module at the end."""
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"name is {name!r}, which another module has; choose a new one.")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif len(input.indices):
                input = input.replace_feature(module(input.features))
        return input


class _OfFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OfFeatures, nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d`` of the features."""


class SparseSyncBatchNorm(_OfFeatures, nn.SyncBatchNorm):
    """``torch.nn.SyncBatchNorm`` of the features."""


class SparseReLU(_OfFeatures, nn.ReLU):
    """``torch.nn.ReLU`` of the features."""


class SparseIdentity(nn.Identity):
    """Returns its input."""


class Identity(nn.Identity):
    """Returns its input."""


class ToDense(SparseModule):
    """Turns a sparse tensor into a dense ``(B, C, n₁, …, n_D)`` one."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Returns its input, since a tensor here has no grid to free."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x
