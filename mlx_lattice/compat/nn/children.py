"""A module's children, in PyTorch's order."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import mlx.nn


def _inside(node: Any) -> Iterator[tuple[str, mlx.nn.Module]]:
    """MLX also finds modules in plain lists and dicts."""
    for key, child in dict.items(node) if isinstance(node, dict) else enumerate(node):
        if isinstance(child, mlx.nn.Module):
            yield str(key), child
        elif isinstance(child, dict | list):
            yield from ((f"{key}.{name}", module) for name, module in _inside(child))


def descendants(
    module: mlx.nn.Module, prefix: str, seen: set[int] | None
) -> Iterator[tuple[str, mlx.nn.Module]]:
    """``module`` and then all that it holds, each once unless ``seen`` is None."""
    if seen is not None:
        if id(module) in seen:
            return
        seen.add(id(module))
    yield prefix, module
    for name, child in _inside(module):
        yield from descendants(child, f"{prefix}.{name}" if prefix else name, seen)


def children_first(module: mlx.nn.Module) -> Iterator[mlx.nn.Module]:
    """The order in which PyTorch's ``apply`` visits."""
    for child in {id(child): child for _, child in _inside(module)}.values():
        yield from children_first(child)
    yield module


class Children(MutableMapping[str, Any]):
    """The modules that one holds directly, as a dict that writes through."""

    def __init__(self, owner: mlx.nn.Module) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        child = dict.get(self.owner, name)
        if not isinstance(child, mlx.nn.Module):
            raise KeyError(name)
        return child

    def __setitem__(self, name: str, module: Any) -> None:
        setattr(self.owner, name, module)

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter([k for k, child in dict.items(self.owner) if isinstance(child, mlx.nn.Module)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
