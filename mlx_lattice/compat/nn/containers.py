"""Containers whose children have PyTorch's keys: ``0``, ``1`` and so on, or given names."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, Self

from mlx_lattice.compat.nn.module import Layer, Module
from mlx_lattice.ops import fused

__all__ = ["Lambda", "ModuleDict", "ModuleList", "Sequential"]


class Lambda(Module):
    """A plain function as a module, which is how a container holds one.

    Args:
        function: What calling the module calls.
    """

    def __init__(self, function: Layer) -> None:
        super().__init__()
        self._configure(function=function)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Ordered(Module):
    def add_module(self, name: str, module: Any) -> None:
        if not callable(module):
            raise ValueError(
                f"Child {name} is a {type(module).__name__}; pass modules, and unpack a list of "
                f"them with *."
            )
        super().add_module(name, module if self.is_module(module) else Lambda(module))

    def _names(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def __len__(self) -> int:
        return len(self._names())

    def __bool__(self) -> bool:
        return len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return iter([child for _, child in self.named_children()])

    def __reversed__(self) -> Iterator[Any]:
        return iter([child for _, child in self.named_children()][::-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._part(list(self.named_children())[index])
        return super().__getitem__(index if isinstance(index, str) else self._names()[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index if isinstance(index, str) else self._names()[index], value)

    def _part(self, children: list[tuple[str, Any]]) -> Any:
        raise NotImplementedError

    def append(self, module: Layer) -> Self:
        """Add a module at the end."""
        number = len(self)
        while str(number) in self:
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Layer]) -> Self:
        """Add modules at the end."""
        for module in modules:
            self.append(module)
        return self

    def insert(self, index: int, module: Layer) -> Self:
        """Add a module before ``index``, and number all of them again."""
        modules = list(self)
        modules.insert(index, module)
        for name in self._names():
            del self[name]
        return self.extend(modules)

    def __iadd__(self, modules: Iterable[Layer]) -> Self:
        return self.extend(modules)


def _can_fuse(module: Any) -> bool:
    return getattr(module, "_fuses", False) and type(module).__module__.startswith("mlx_lattice.")


class Sequential(_Ordered):
    """Calls its modules in turn, and fuses the layers that follow one another.

    A run of convolutions, linear layers, batch norms and activations of `mlx_lattice.compat` is
    called under `mlx_lattice.fused`. Any other module, such as one of your own classes, ends the
    run and is called as it is.

    Args:
        *args: The modules one by one, or a single dict of them by name.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping) and not self.is_module(args[0]):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def _part(self, children: list[tuple[str, Any]]) -> Any:
        return Sequential(dict(children))

    def forward(self, input: Any) -> Any:
        # A caller's own module may apply a transform of MLX, which cannot be done inside `fused`.
        for can_fuse, modules in groupby(self, _can_fuse):
            input = (fused(self._run) if can_fuse else self._run)(modules, input)
        return input

    def _run(self, modules: Iterable[Any], input: Any) -> Any:
        for module in modules:
            input = module(input)
        return input


class ModuleList(_Ordered):
    """A list of modules, whose parameters are named ``0.weight``, ``1.weight`` and so on.

    Args:
        modules: The modules to start with.
    """

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, children: list[tuple[str, Any]]) -> Any:
        return ModuleList(child for _, child in children)


class ModuleDict(Module):
    """Modules by name. Add more by assignment, since ``update`` is MLX's and sets parameters.

    Args:
        modules: The modules to start with, as a dict or as pairs of a name and a module.
    """

    def __init__(
        self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        super().__init__()
        for name, module in dict(modules or {}).items():
            self[name] = module
