"""A layer of `mlx_lattice.compat` as a PyTorch module."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import mlx.core as mx
import torch
from torch import nn

from mlx_lattice.core.pickling import VERSION, Versioned
from mlx_lattice.torch.adapter import call, operand


def _settings(layer: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(layer).items() if not k.startswith("_") and k != "training"}


def _ported(kind: type, attributes: dict[str, Any]) -> Any:
    """A compat layer that has just these attributes."""
    layer: Any = dict.__new__(kind)
    vars(layer).update(attributes)
    return layer


class Lifted(nn.Module):
    """Holds a compat layer's settings and parameters as plain attributes, as the original does.

    Each call lends them to that layer's ``forward``. So nothing of MLX needs copying or pickling,
    and a later change to an attribute takes effect.
    """

    counterpart: ClassVar[type]
    parameter_names: ClassVar[tuple[str, ...]] = ()
    is_product: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"pickle_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Versioned.__setstate__(self, {})  # type: ignore[arg-type]

    def take_after(self, layer: Any) -> None:
        """Take the settings of a new compat layer, and parameters of the same shapes."""
        vars(self).update(_settings(layer))
        for name in self.parameter_names:
            array = vars(self).pop(name) if name in vars(self) else layer[name]
            self.register_parameter(
                name, array if array is None else nn.Parameter(torch.empty(array.shape))
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters again, in the order and the range in which the original does."""
        for name in self.parameter_names:
            if (parameter := getattr(self, name)) is not None:
                bound = _ported(self._kind(), _settings(self)).fan ** -0.5
                nn.init.uniform_(parameter, -bound, bound)

    def _kind(self) -> type:
        return self.counterpart

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind, settings = self._kind(), _settings(self)

        def run(parameters: dict[str, mx.array], args: Any, kwargs: Any) -> Any:
            return _ported(kind, settings | parameters).forward(*args, **kwargs)

        parameters = {name: operand(getattr(self, name)) for name in self.parameter_names}
        arguments = parameters, args, kwargs
        return call(run, arguments, is_product=self.is_product, is_linear=self.is_linear)

    def extra_repr(self) -> str:
        return _ported(self._kind(), _settings(self)).extra_repr()


def lift(counterpart: type, base: type[Lifted], *, is_linear: bool = False) -> Any:
    """The subclass of ``base``, in its file, that has the name and arguments of ``counterpart``."""

    @functools.wraps(counterpart.__init__)  # type: ignore[misc]
    def initialize(self: Lifted, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        self.take_after(counterpart(*args, **kwargs))

    members = {
        "__init__": initialize,
        "__doc__": counterpart.__doc__,
        "__module__": base.__module__,
        "counterpart": counterpart,
        "is_linear": is_linear,
    }
    return type(counterpart.__name__, (base,), members)
