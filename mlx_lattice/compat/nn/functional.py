"""The activations of ``torch.nn.functional``. Each takes an array or a sparse tensor.

``inplace=True`` changes a sparse tensor, as in the original libraries, but never a bare array.
"""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice.compat.nn.rows import as_matrix, on_features, on_rows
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
    """``max(x, 0)``."""
    return _native(input, "relu", inplace)


def silu(input: Any, inplace: bool = False) -> Any:
    """``x · sigmoid(x)``."""
    return _native(input, "silu", inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    """``x``, times ``negative_slope`` below 0."""
    return _native(input, "leaky_relu", inplace, alpha=negative_slope)


def gelu(input: Any, approximate: str = "none") -> Any:
    """GELU, exact or in its ``tanh`` form."""
    return _native(input, "gelu", approximate=approximate)


def sigmoid(input: Any) -> Any:
    """``1 / (1 + exp(−x))``."""
    return _native(input, "sigmoid")


def tanh(input: Any) -> Any:
    """``tanh(x)``."""
    return _native(input, "tanh")


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """``log(1 + exp(beta · x)) / beta``."""
    return _native(input, "softplus", beta=beta, threshold=threshold)


def _elu(x: mx.array, alpha: float, width: float = 1.0) -> mx.array:
    # The clamp keeps an overflow in the branch not taken out of the gradient.
    return mx.where(x > 0, x, alpha * mx.expm1(mx.minimum(x, 0) / width))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """``x``, or ``alpha · (exp(x) − 1)`` below 0."""
    return on_features(input, lambda x: _elu(x, alpha), inplace)


def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """``x``, or ``alpha · (exp(x / alpha) − 1)`` below 0."""
    return on_features(input, lambda x: _elu(x, alpha, alpha), inplace)


def selu(input: Any, inplace: bool = False) -> Any:
    """The self-normalising multiple of `elu`."""
    return on_features(input, lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), inplace)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    """``x`` clipped to a range."""
    return on_features(input, lambda x: mx.clip(x, min_val, max_val), inplace)


def relu6(input: Any, inplace: bool = False) -> Any:
    """``x`` clipped to 0..6."""
    return hardtanh(input, 0.0, 6.0, inplace)


def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    """``x / 6 + 1/2``, clipped to 0..1."""
    return on_features(input, lambda x: mx.clip(x / 6 + 0.5, 0, 1), inplace)


def hardswish(input: Any, inplace: bool = False) -> Any:
    """``x · hardsigmoid(x)``."""
    return on_features(input, lambda x: x * hardsigmoid(x), inplace)


def mish(input: Any, inplace: bool = False) -> Any:
    """``x · tanh(softplus(x))``."""
    return on_features(input, lambda x: x * mx.tanh(softplus(x)), inplace)


def hardshrink(input: Any, lambd: float = 0.5) -> Any:
    """``x``, or 0 within ``lambd`` of 0."""
    return on_features(input, lambda x: mx.where(mx.abs(x) > lambd, x, 0))


def softshrink(input: Any, lambd: float = 0.5) -> Any:
    """``x`` moved towards 0 by up to ``lambd``."""
    return on_features(input, lambda x: x - mx.clip(x, -lambd, lambd))


def tanhshrink(input: Any) -> Any:
    """``x − tanh(x)``."""
    return on_features(input, lambda x: x - mx.tanh(x))


def softsign(input: Any) -> Any:
    """``x / (1 + |x|)``."""
    return on_features(input, lambda x: x / (1 + mx.abs(x)))


def logsigmoid(input: Any) -> Any:
    """``log(sigmoid(x))``."""
    return on_features(input, lambda x: -mx.logaddexp(-x, 0))


def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    """``x`` above ``threshold``, and ``value`` elsewhere."""
    return on_features(input, lambda x: mx.where(x > threshold, x, value), inplace)


def prelu(input: Any, weight: mx.array) -> Any:
    """`leaky_relu` with one slope, or one for each channel."""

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
    """`leaky_relu` with random slopes in training, and their mean otherwise."""
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)

    def function(x: mx.array) -> mx.array:
        return mx.where(x >= 0, x, mx.random.uniform(lower, upper, x.shape).astype(x.dtype) * x)

    return on_features(input, function, inplace)


def _axis(x: mx.array, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Any, dim: int | None = None) -> Any:
    """Softmax along ``dim``; by default over the channels of a matrix."""
    return on_features(input, lambda x: mx.softmax(x, axis=_axis(x, dim), precise=True))


def softmin(input: Any, dim: int | None = None) -> Any:
    """``softmax(−x)``."""
    return on_features(input, lambda x: softmax(-x, dim))


def log_softmax(input: Any, dim: int | None = None) -> Any:
    """``log(softmax(x))``."""
    return on_features(input, lambda x: x - mx.logsumexp(x, axis=_axis(x, dim), keepdims=True))


def glu(input: Any, dim: int = -1) -> Any:
    """One half along ``dim`` times the sigmoid of the other."""
    return on_features(input, lambda x: mlx.nn.glu(x, dim))


def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    """``x`` over its ``p``-norm along ``dim``."""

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
    return training and p > 0


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Zero each element with probability ``p``, and scale the rest."""
    if not _drops(p, training):
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return on_features(input, lambda x: mx.where(_kept(x, p), x * scale, 0), inplace)


def alpha_dropout(input: Any, p: float = 0.5, training: bool = False, inplace: bool = False) -> Any:
    """The dropout that keeps the mean and variance that `selu` gives."""
    if not _drops(p, training):
        return input
    floor = -_SELU_ALPHA * _SELU_SCALE
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0.0
    return on_features(
        input, lambda x: scale * (mx.where(_kept(x, p), x, floor) - floor * p), inplace
    )


def linear(input: Any, weight: Any, bias: mx.array | None = None) -> Any:
    """``x @ weight.T + bias``."""

    def function(x: Any) -> Any:
        return project(x, weight, bias)

    return on_rows(input, lambda x: as_matrix(x, -1, function))
