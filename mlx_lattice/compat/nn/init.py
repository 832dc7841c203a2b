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
    tensor[...] = make(tensor.shape).astype(tensor.dtype)
    return tensor


def constant_(tensor: mx.array, val: float) -> mx.array:
    """Fill an array with one value.

    Args:
        tensor: The array to overwrite.
        val: The value.
    """
    return _write(tensor, lambda shape: mx.full(shape, val))


def zeros_(tensor: mx.array) -> mx.array:
    """Fill an array with 0.

    Args:
        tensor: The array to overwrite.
    """
    return constant_(tensor, 0)


def ones_(tensor: mx.array) -> mx.array:
    """Fill an array with 1.

    Args:
        tensor: The array to overwrite.
    """
    return constant_(tensor, 1)


def uniform_(tensor: mx.array, a: float = 0.0, b: float = 1.0) -> mx.array:
    """Fill an array from a uniform distribution.

    Args:
        tensor: The array to overwrite.
        a: The lower bound.
        b: The upper bound.
    """
    return _write(tensor, lambda shape: mx.random.uniform(a, b, shape))


def normal_(tensor: mx.array, mean: float = 0.0, std: float = 1.0) -> mx.array:
    """Fill an array from a normal distribution.

    Args:
        tensor: The array to overwrite.
        mean: The mean of the normal distribution.
        std: Its standard deviation.
    """
    return _write(tensor, lambda shape: mx.random.normal(shape, loc=mean, scale=std))


def trunc_normal_(
    tensor: mx.array, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> mx.array:
    """Fill an array from the part of a normal distribution that lies between two bounds.

    Args:
        tensor: The array to overwrite.
        mean: The mean of the normal distribution.
        std: Its standard deviation.
        a: The lower bound.
        b: The upper bound.
    """
    low, high = (a - mean) / std, (b - mean) / std
    return _write(tensor, lambda shape: mean + std * mx.random.truncated_normal(low, high, shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's spread that keeps the variance through an activation.

    Args:
        nonlinearity: ``"relu"``, ``"leaky_relu"``, ``"tanh"``, ``"selu"`` or ``"sigmoid"``.
            ``"linear"`` and ``"conv1d"`` to ``"conv3d"`` give 1.
        param: The slope of a leaky ReLU. The default is 0.01.
    """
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
    """Fill a weight by He's initialisation, from a normal distribution.

    Args:
        tensor: The weight to overwrite, whose axes are ``(out, in, ...)``.
        a: The slope of the leaky ReLU that follows.
        mode: ``"fan_in"`` keeps the variance of the forward pass, and ``"fan_out"`` that of the
            gradient.
        nonlinearity: The activation that follows, as in `calculate_gain`.
    """
    return normal_(tensor, std=kaiming_std(_fans(tensor), a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: mx.array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> mx.array:
    """Fill a weight by He's initialisation, from a uniform distribution.

    Args:
        tensor: The weight to overwrite, whose axes are ``(out, in, ...)``.
        a: The slope of the leaky ReLU that follows.
        mode: ``"fan_in"`` keeps the variance of the forward pass, and ``"fan_out"`` that of the
            gradient.
        nonlinearity: The activation that follows, as in `calculate_gain`.
    """
    bound = math.sqrt(3) * kaiming_std(_fans(tensor), a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: mx.array, gain: float = 1.0) -> mx.array:
    """Fill a weight by Glorot's initialisation, from a normal distribution.

    Args:
        tensor: The weight to overwrite, whose axes are ``(out, in, ...)``.
        gain: A factor on the spread, as `calculate_gain` returns.
    """
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor))))


def xavier_uniform_(tensor: mx.array, gain: float = 1.0) -> mx.array:
    """Fill a weight by Glorot's initialisation, from a uniform distribution.

    Args:
        tensor: The weight to overwrite, whose axes are ``(out, in, ...)``.
        gain: A factor on the spread, as `calculate_gain` returns.
    """
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound)
