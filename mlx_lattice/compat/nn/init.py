"""``torch.nn.init``: each function writes to its array in place, and returns it."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_lattice.engine.checks import require_array, require_choice

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75} | dict.fromkeys(
    ("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0
)


def _write(tensor: mx.array, make: Callable[[tuple[int, ...]], mx.array]) -> mx.array:
    require_array(tensor, "tensor")
    tensor[...] = make(tensor.shape)
    return tensor


def constant_(tensor: mx.array, val: float) -> mx.array:
    """Fill with ``val``."""
    return _write(tensor, lambda shape: mx.full(shape, val))


def zeros_(tensor: mx.array) -> mx.array:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: mx.array) -> mx.array:
    """Fill with 1."""
    return constant_(tensor, 1)


def uniform_(tensor: mx.array, a: float = 0.0, b: float = 1.0) -> mx.array:
    """Draw uniformly between ``a`` and ``b``."""
    return _write(tensor, lambda shape: mx.random.uniform(a, b, shape))


def normal_(tensor: mx.array, mean: float = 0.0, std: float = 1.0) -> mx.array:
    """Draw from a normal distribution."""
    return _write(tensor, lambda shape: mx.random.normal(shape, loc=mean, scale=std))


def trunc_normal_(
    tensor: mx.array, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> mx.array:
    """Draw from the part of a normal distribution between ``a`` and ``b``."""
    low, high = (a - mean) / std, (b - mean) / std
    return _write(tensor, lambda shape: mean + std * mx.random.truncated_normal(low, high, shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation; ``param`` is a leaky slope."""
    require_choice(nonlinearity, (*_GAINS, "leaky_relu"), "nonlinearity")
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def _fans(tensor: mx.array) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"tensor has shape {tensor.shape}; a fan needs at least two axes.")
    return tensor.size // tensor.shape[0], tensor.size // tensor.shape[1]


def kaiming_std(fans: tuple[int, int], a: float, mode: str, nonlinearity: str) -> float:
    require_choice(mode.lower(), ("fan_in", "fan_out"), "mode")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower() == "fan_out"])


def kaiming_normal_(
    tensor: mx.array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> mx.array:
    """He's normal initialisation, for a weight whose axes are ``(out, in, ...)``."""
    return normal_(tensor, std=kaiming_std(_fans(tensor), a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: mx.array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> mx.array:
    """He's uniform initialisation, for a weight whose axes are ``(out, in, ...)``."""
    bound = math.sqrt(3) * kaiming_std(_fans(tensor), a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: mx.array, gain: float = 1.0) -> mx.array:
    """Glorot's normal initialisation."""
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor))))


def xavier_uniform_(tensor: mx.array, gain: float = 1.0) -> mx.array:
    """Glorot's uniform initialisation."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound)
