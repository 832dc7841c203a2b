"""The activations as modules. Each takes its function's arguments after the first."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import mlx.core as mx

from mlx_lattice.compat.nn import functional
from mlx_lattice.compat.nn.rows import RowLayer
from mlx_lattice.engine.checks import require_sizes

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


class AlphaDropout(Activation, function=functional.alpha_dropout):
    """`functional.alpha_dropout` as a module: ``AlphaDropout(p=0.5, inplace=False)``."""


class CELU(Activation, function=functional.celu):
    """`functional.celu` as a module: ``CELU(alpha=1.0, inplace=False)``."""


class Dropout(Activation, function=functional.dropout):
    """`functional.dropout` as a module: ``Dropout(p=0.5, inplace=False)``."""


class ELU(Activation, function=functional.elu):
    """`functional.elu` as a module: ``ELU(alpha=1.0, inplace=False)``."""


class GELU(Activation, function=functional.gelu):
    """`functional.gelu` as a module: ``GELU(approximate="none")``."""


class GLU(Activation, function=functional.glu):
    """`functional.glu` as a module: ``GLU(dim=-1)``."""


class Hardshrink(Activation, function=functional.hardshrink):
    """`functional.hardshrink` as a module: ``Hardshrink(lambd=0.5)``."""


class Hardsigmoid(Activation, function=functional.hardsigmoid):
    """`functional.hardsigmoid` as a module: ``Hardsigmoid(inplace=False)``."""


class Hardswish(Activation, function=functional.hardswish):
    """`functional.hardswish` as a module: ``Hardswish(inplace=False)``."""


class Hardtanh(Activation, function=functional.hardtanh):
    """`functional.hardtanh` as a module: ``Hardtanh(min_val=-1.0, max_val=1.0, inplace=False)``."""


class LeakyReLU(Activation, function=functional.leaky_relu):
    """`functional.leaky_relu` as a module: ``LeakyReLU(negative_slope=0.01, inplace=False)``."""


class LogSigmoid(Activation, function=functional.logsigmoid):
    """`functional.logsigmoid` as a module: ``LogSigmoid()``."""


class LogSoftmax(Activation, function=functional.log_softmax):
    """`functional.log_softmax` as a module: ``LogSoftmax(dim=None)``."""


class Mish(Activation, function=functional.mish):
    """`functional.mish` as a module: ``Mish(inplace=False)``."""


class RReLU(Activation, function=functional.rrelu):
    """`functional.rrelu` as a module: ``RReLU(lower=1/8, upper=1/3, inplace=False)``."""


class ReLU(Activation, function=functional.relu):
    """`functional.relu` as a module: ``ReLU(inplace=False)``."""


class ReLU6(Activation, function=functional.relu6):
    """`functional.relu6` as a module: ``ReLU6(inplace=False)``."""


class SELU(Activation, function=functional.selu):
    """`functional.selu` as a module: ``SELU(inplace=False)``."""


class SiLU(Activation, function=functional.silu):
    """`functional.silu` as a module: ``SiLU(inplace=False)``."""


class Sigmoid(Activation, function=functional.sigmoid):
    """`functional.sigmoid` as a module: ``Sigmoid()``."""


class Softmax(Activation, function=functional.softmax):
    """`functional.softmax` as a module: ``Softmax(dim=None)``."""


class Softmin(Activation, function=functional.softmin):
    """`functional.softmin` as a module: ``Softmin(dim=None)``."""


class Softplus(Activation, function=functional.softplus):
    """`functional.softplus` as a module: ``Softplus(beta=1.0, threshold=20.0)``."""


class Softshrink(Activation, function=functional.softshrink):
    """`functional.softshrink` as a module: ``Softshrink(lambd=0.5)``."""


class Softsign(Activation, function=functional.softsign):
    """`functional.softsign` as a module: ``Softsign()``."""


class Tanh(Activation, function=functional.tanh):
    """`functional.tanh` as a module: ``Tanh()``."""


class Tanhshrink(Activation, function=functional.tanhshrink):
    """`functional.tanhshrink` as a module: ``Tanhshrink()``."""


class Threshold(Activation, function=functional.threshold):
    """`functional.threshold` as a module: ``Threshold(threshold, value, inplace=False)``."""


class PReLU(RowLayer):
    """Multiplies the negative features by learned slopes, which it holds as ``weight``.

    Args:
        num_parameters: 1 for a single slope, or the number of channels for one each.
        init: The slope to start from.
    """

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        require_sizes(num_parameters=num_parameters)
        self.num_parameters, self.weight = num_parameters, mx.full((num_parameters,), float(init))

    def _apply(self, input: Any) -> Any:
        return functional.prelu(input, self.weight)
