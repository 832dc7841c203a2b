"""The activations as modules. Each takes its function's arguments after the first."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import mlx.core as mx

from mlx_lattice.compat.nn import functional
from mlx_lattice.compat.nn.rows import RowLayer

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "AlphaDropout",
    "Dropout",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class Activation(RowLayer):
    _function: ClassVar[Callable[..., Any]]
    _settings: ClassVar[list[inspect.Parameter]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        if function is not None:
            cls._function = staticmethod(function)
            cls._settings = list(inspect.signature(function).parameters.values())[1:]
            cls.__doc__ = function.__doc__

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        signature = inspect.Signature([each for each in self._settings if each.name != "training"])
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self._configure(**bound.arguments)

    def _arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in self._settings}

    def _apply(self, input: Any) -> Any:
        return type(self)._function(input, **self._arguments())

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in self._arguments().items() if k != "training")


class AlphaDropout(Activation, function=functional.alpha_dropout): ...


class CELU(Activation, function=functional.celu): ...


class Dropout(Activation, function=functional.dropout): ...


class ELU(Activation, function=functional.elu): ...


class GELU(Activation, function=functional.gelu): ...


class GLU(Activation, function=functional.glu): ...


class Hardshrink(Activation, function=functional.hardshrink): ...


class Hardsigmoid(Activation, function=functional.hardsigmoid): ...


class Hardswish(Activation, function=functional.hardswish): ...


class Hardtanh(Activation, function=functional.hardtanh): ...


class LeakyReLU(Activation, function=functional.leaky_relu): ...


class LogSigmoid(Activation, function=functional.logsigmoid): ...


class LogSoftmax(Activation, function=functional.log_softmax): ...


class Mish(Activation, function=functional.mish): ...


class RReLU(Activation, function=functional.rrelu): ...


class ReLU(Activation, function=functional.relu): ...


class ReLU6(Activation, function=functional.relu6): ...


class SELU(Activation, function=functional.selu): ...


class SiLU(Activation, function=functional.silu): ...


class Sigmoid(Activation, function=functional.sigmoid): ...


class Softmax(Activation, function=functional.softmax): ...


class Softmin(Activation, function=functional.softmin): ...


class Softplus(Activation, function=functional.softplus): ...


class Softshrink(Activation, function=functional.softshrink): ...


class Softsign(Activation, function=functional.softsign): ...


class Tanh(Activation, function=functional.tanh): ...


class Tanhshrink(Activation, function=functional.tanhshrink): ...


class Threshold(Activation, function=functional.threshold): ...


class PReLU(RowLayer):
    """`LeakyReLU` whose slope, or slope for each channel, is learned."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.num_parameters, self.weight = num_parameters, mx.full((num_parameters,), float(init))

    def _apply(self, input: Any) -> Any:
        return functional.prelu(input, self.weight)
