"""The coordinate manager, whose methods take and give tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mlx_lattice.compat import minkowski as compat
from mlx_lattice.torch.adapter import call, mapped
from mlx_lattice.torch.exchange import CPU


def _giving_tensors(method: Callable[..., Any], dtype: torch.dtype | None = None) -> Any:
    @functools.wraps(method)
    def wrapper(self: "CoordinateManager", *args: Any, **kwargs: Any) -> Any:
        results = call(method, (self, *args), kwargs, device=self.device)
        return mapped(lambda x: x.to(dtype) if dtype and torch.is_tensor(x) else x, results)

    return wrapper


class CoordinateManager(compat.CoordinateManager):
    """Holds coordinate maps; see `mlx_lattice.compat.minkowski.CoordinateManager`.

    Attributes:
        device: Where its results go, which is the device of its latest tensor.
    """

    device = CPU

    get_coordinates = _giving_tensors(compat.CoordinateManager.get_coordinates)
    get_coordinate_field = _giving_tensors(compat.CoordinateManager.get_coordinate_field)
    kernel_map = get_kernel_map = _giving_tensors(compat.CoordinateManager.kernel_map)
    origin_map = _giving_tensors(compat.CoordinateManager.origin_map)
    insert_and_map = _giving_tensors(compat.CoordinateManager.insert_and_map, torch.int64)
    stride_map = _giving_tensors(compat.CoordinateManager.stride_map, torch.int64)
    union_map = _giving_tensors(compat.CoordinateManager.union_map, torch.int64)


def adopt(manager: Any, device: torch.device) -> None:
    """Make a manager that compat has created one of ours, without changing its identity."""
    if not isinstance(manager, CoordinateManager):
        manager.__class__ = CoordinateManager
    manager.device = device
