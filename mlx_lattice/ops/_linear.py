"""The linear map of the modules: in the features' dtype, to which the weight is rounded."""

from typing import Any

import mlx.core as mx

from mlx_lattice.core._checks import require_array, require_float
from mlx_lattice.core.quantized import QuantizedWeight, packed
from mlx_lattice.core.tensor import SparseTensor, require_tensor
from mlx_lattice.ops._convolve import AnyWeight, channel_vector
from mlx_lattice.ops._intercept import interceptable
from mlx_lattice.ops._norms import require_matrix
from mlx_lattice.ops._steps import Known, Product, Step
from mlx_lattice.ops.fusion import result_of, step_of


def _linear(source: Step, weight: Any, bias: mx.array | None) -> Step:
    require_float(source)
    taps: Any
    if isinstance(weight, QuantizedWeight):
        taps = packed(weight)
        found = f"{weight.in_channels} input channels and kernel_size {weight.kernel_size}"
    else:
        require_array(weight, "weight")
        require_float(weight, "weight")
        taps, found = weight[:, None] if weight.ndim == 2 else None, f"shape {weight.shape}"
    if taps is None or taps.shape[1:] != (1, source.shape[1]):
        raise ValueError(
            f"weight must have shape (C_out, {source.shape[1]}) for features of "
            f"{source.shape[1]} channels; got {found}."
        )
    return Product(source, taps, None, channel_vector(bias, taps.shape[0], "bias", source.dtype))


@interceptable
def linear(x: SparseTensor, weight: AnyWeight, bias: mx.array | None = None) -> SparseTensor:
    return result_of(require_tensor(x), _linear(step_of(x), weight, bias))


@interceptable
def linear_features(x: mx.array, weight: AnyWeight, bias: mx.array | None = None) -> mx.array:
    require_matrix(x)
    return _linear(Known(x), weight, bias).value()


def linear_of_either(x: Any, weight: AnyWeight, bias: mx.array | None = None) -> Any:
    """For a tensor or a plain array."""
    return (linear_features if isinstance(x, mx.array) else linear)(x, weight, bias)
