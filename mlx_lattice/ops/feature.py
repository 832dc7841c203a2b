"""Operations on features alone. Those on tensors keep the identity and all metadata."""

from typing import Any

import mlx.core as mx

from mlx_lattice.core._checks import FLOATS
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.ops import _linear
from mlx_lattice.ops._activations import (
    activation,
    dropout,
    gelu,
    leaky_relu,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from mlx_lattice.ops._convolve import AnyWeight
from mlx_lattice.ops._norms import (
    batch_norm,
    batch_norm_features,
    group_norm,
    instance_norm,
    layer_norm,
    layer_norm_features,
    rms_norm,
    rms_norm_features,
)

__all__ = [
    "activation",
    "batch_norm",
    "batch_norm_features",
    "dropout",
    "gelu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "layer_norm_features",
    "leaky_relu",
    "linear",
    "linear_features",
    "relu",
    "rms_norm",
    "rms_norm_features",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
]


def _promoted(x: Any, weight: Any) -> Any:
    dtypes = [getattr(side, "dtype", None) for side in (x, weight)]
    are_float = all(isinstance(dtype, mx.Dtype) and dtype in FLOATS for dtype in dtypes)
    if not are_float or x.dtype == weight.dtype:
        return x
    return x.astype(mx.float64 if mx.float64 in dtypes else mx.float32)


def linear(x: SparseTensor, weight: AnyWeight, bias: mx.array | None = None) -> SparseTensor:
    """``feats @ weight.T + bias``.

    ``weight`` is ``(C_out, C_in)``, and two float dtypes promote as in ``@``. Or it is a
    `QuantizedWeight` with one tap, and the result has the features' dtype.
    """
    return _linear.linear(_promoted(x, weight), weight, bias)


def linear_features(x: mx.array, weight: AnyWeight, bias: mx.array | None = None) -> mx.array:
    """`linear` of a plain ``(N, C_in)`` array."""
    return _linear.linear_features(_promoted(x, weight), weight, bias)
