"""The activations of ``torch.nn.functional``. Each takes an array or a sparse tensor.

``inplace=True`` changes a sparse tensor, as in the original libraries, but never a bare array.
"""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice.compat.nn.rows import as_matrix, on_features, on_rows
from mlx_lattice.engine.replay import require_replay
from mlx_lattice.ops.feature.activations import Kind, activate_either
from mlx_lattice.ops.feature.dense import project

__all__ = [
    "alpha_dropout",
    "celu",
    "dropout",
    "elu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mish",
    "normalize",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _native(input: Any, kind: Kind, inplace: bool = False, **options: Any) -> Any:
    return on_rows(input, lambda x: activate_either(x, kind, **options), inplace)


def relu(input: Any, inplace: bool = False) -> Any:
    """Apply ``max(x, 0)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return _native(input, "relu", inplace)


def silu(input: Any, inplace: bool = False) -> Any:
    """Apply ``x · sigmoid(x)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return _native(input, "silu", inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    """Multiply the negative features by a slope, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        negative_slope: The slope below 0.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return _native(input, "leaky_relu", inplace, alpha=negative_slope)


def gelu(input: Any, approximate: str = "none") -> Any:
    """Apply ``x · Φ(x)`` to each feature, where ``Φ`` is the standard normal CDF.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        approximate: ``"none"`` for the exact form, or ``"tanh"``.
    """
    return _native(input, "gelu", approximate=approximate)


def sigmoid(input: Any) -> Any:
    """Apply ``1 / (1 + exp(−x))`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
    """
    return _native(input, "sigmoid")


def tanh(input: Any) -> Any:
    """Apply ``tanh(x)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
    """
    return _native(input, "tanh")


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """Apply ``log(1 + exp(beta · x)) / beta`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        beta: The sharpness of the bend.
        threshold: Where ``beta · x`` exceeds this, the result is ``x`` itself.
    """
    return _native(input, "softplus", beta=beta, threshold=threshold)


def _elu(x: mx.array, alpha: float, width: float = 1.0) -> mx.array:
    # The clamp keeps an overflow in the branch not taken out of the gradient.
    return mx.where(x > 0, x, alpha * mx.expm1(mx.minimum(x, 0) / width))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """Apply ``alpha · (exp(x) − 1)`` to the negative features, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        alpha: The result tends to ``-alpha`` far below 0.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: _elu(x, alpha), inplace)


def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """Apply ``alpha · (exp(x / alpha) − 1)`` to the negative features, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        alpha: The result tends to ``-alpha`` far below 0.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: _elu(x, alpha, alpha), inplace)


def selu(input: Any, inplace: bool = False) -> Any:
    """Apply the self-normalising ``1.0507 · elu(x, alpha=1.6733)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), inplace)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    """Clip each feature to a range.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        min_val: The lowest result.
        max_val: The highest result.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: mx.clip(x, min_val, max_val), inplace)


def relu6(input: Any, inplace: bool = False) -> Any:
    """Clip each feature to the range from 0 to 6.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return hardtanh(input, 0.0, 6.0, inplace)


def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    """Apply ``x / 6 + 1/2`` to each feature, and clip it to the range from 0 to 1.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: mx.clip(x / 6 + 0.5, 0, 1), inplace)


def hardswish(input: Any, inplace: bool = False) -> Any:
    """Apply ``x · hardsigmoid(x)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: x * hardsigmoid(x), inplace)


def mish(input: Any, inplace: bool = False) -> Any:
    """Apply ``x · tanh(softplus(x))`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: x * mx.tanh(softplus(x)), inplace)


def hardshrink(input: Any, lambd: float = 0.5) -> Any:
    """Zero the features that are close to 0, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        lambd: The largest magnitude that becomes 0.
    """
    return on_features(input, lambda x: mx.where(mx.abs(x) > lambd, x, 0))


def softshrink(input: Any, lambd: float = 0.5) -> Any:
    """Move each feature towards 0, without passing it.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        lambd: How far to move.
    """
    return on_features(input, lambda x: x - mx.clip(x, -lambd, lambd))


def tanhshrink(input: Any) -> Any:
    """Apply ``x − tanh(x)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
    """
    return on_features(input, lambda x: x - mx.tanh(x))


def softsign(input: Any) -> Any:
    """Apply ``x / (1 + |x|)`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
    """
    return on_features(input, lambda x: x / (1 + mx.abs(x)))


def logsigmoid(input: Any) -> Any:
    """Apply ``log(sigmoid(x))`` to each feature.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
    """
    return on_features(input, lambda x: -mx.logaddexp(-x, 0))


def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    """Keep the features above a threshold, and replace the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        threshold: The largest feature that is replaced.
        value: What replaces it.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    return on_features(input, lambda x: mx.where(x > threshold, x, value), inplace)


def prelu(input: Any, weight: mx.array) -> Any:
    """Multiply the negative features by learned slopes, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        weight: One slope, or ``(C,)`` slopes for the channels.
    """

    def function(x: mx.array) -> mx.array:
        return mx.where(x > 0, x, weight.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2)) * x)

    return on_features(input, function)


def rrelu(
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    """Multiply the negative features by random slopes, and keep the others.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        lower: The smallest slope.
        upper: The largest slope.
        training: If false, every slope is the mean of those two.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    require_replay("RReLU")

    def function(x: mx.array) -> mx.array:
        return mx.where(x >= 0, x, mx.random.uniform(lower, upper, x.shape).astype(x.dtype) * x)

    return on_features(input, function, inplace)


def _axis(x: mx.array, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Any, dim: int | None = None) -> Any:
    """Apply ``exp(x) / Σ exp(x)`` along an axis.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        dim: The axis to normalise over. For a matrix or a sparse tensor, the default is the
            channels.
    """
    return on_features(input, lambda x: mx.softmax(x, axis=_axis(x, dim), precise=True))


def softmin(input: Any, dim: int | None = None) -> Any:
    """Apply ``softmax(−x)`` along an axis.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        dim: The axis to normalise over. For a matrix or a sparse tensor, the default is the
            channels.
    """
    return on_features(input, lambda x: softmax(-x, dim))


def log_softmax(input: Any, dim: int | None = None) -> Any:
    """Apply ``log(softmax(x))`` along an axis.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        dim: The axis to normalise over. For a matrix or a sparse tensor, the default is the
            channels.
    """
    return on_features(input, lambda x: x - mx.logsumexp(x, axis=_axis(x, dim), keepdims=True))


def glu(input: Any, dim: int = -1) -> Any:
    """Multiply the first half of the features by the sigmoid of the second half.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        dim: The axis to halve.
    """
    return on_features(input, lambda x: mlx.nn.glu(x, dim))


def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    """Divide the features by their norm along an axis.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        p: The order of the norm.
        dim: The axis, which is the channels by default.
        eps: The smallest divisor.
    """

    def function(x: mx.array) -> mx.array:
        wide = x.astype(mx.float32) if x.dtype.size == 2 else x
        # A zero row would give the norm a NaN gradient.
        is_zero = (wide == 0).all(axis=dim, keepdims=True)
        norm = mx.linalg.norm(mx.where(is_zero, 1, wide), p, dim, keepdims=True)
        return (wide / mx.maximum(mx.where(is_zero, 0, norm), eps)).astype(x.dtype)

    return on_features(input, function)


def _kept(x: mx.array, p: float) -> mx.array:
    return mx.random.bernoulli(1 - p, x.shape)


def _drops(p: float, training: bool) -> bool:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p!r}.")
    if training and p > 0:
        require_replay("Dropout")
    return training and p > 0


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Zero features at random, and scale the rest by ``1 / (1 − p)``.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        p: The probability of dropping each element.
        training: If false, the input is returned as it is.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    if not _drops(p, training):
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return on_features(input, lambda x: mx.where(_kept(x, p), x * scale, 0), inplace)


def alpha_dropout(input: Any, p: float = 0.5, training: bool = False, inplace: bool = False) -> Any:
    """Drop features at random in the way that keeps the mean and variance that `selu` gives.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        p: The probability of dropping each element.
        training: If false, the input is returned as it is.
        inplace: Whether a sparse tensor is changed in place. An array never is.
    """
    if not _drops(p, training):
        return input
    floor = -_SELU_ALPHA * _SELU_SCALE
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0.0
    return on_features(
        input, lambda x: scale * (mx.where(_kept(x, p), x, floor) - floor * p), inplace
    )


def linear(input: Any, weight: Any, bias: mx.array | None = None) -> Any:
    """Compute ``x @ weight.T + bias`` over the last axis.

    Args:
        input: An array, or a sparse tensor of any of the three libraries.
        weight: A ``(C_out, C_in)`` array.
        bias: A ``(C_out,)`` vector to add, or None.
    """

    def function(x: Any) -> Any:
        return project(x, weight, bias)

    return on_rows(input, lambda x: as_matrix(x, -1, function))
