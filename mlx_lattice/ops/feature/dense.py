"""The linear map of each row's channels."""

from typing import Any

import mlx.core as mx

from mlx_lattice.core.quantized import AnyWeight, QuantizedWeight, packed
from mlx_lattice.core.tensor import SparseTensor, layout_of, result_of, step_of
from mlx_lattice.engine.checks import FLOATS, require_array, require_float, require_matrix
from mlx_lattice.engine.fusion import Known, Product, Step
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.products import channel_vector

__all__ = ["linear", "linear_features"]


def _product(source: Step, weight: Any, bias: mx.array | None) -> Step:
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
def project(x: Any, weight: AnyWeight, bias: mx.array | None = None) -> Any:
    """The modules' linear map of a tensor or an array, to whose dtype the weight is rounded."""
    if isinstance(x, mx.array):
        require_matrix(x)
        return _product(Known(x), weight, bias).value()
    return result_of(layout_of(x), _product(step_of(x), weight, bias))


def _promoted(x: Any, weight: Any) -> Any:
    dtypes = [getattr(side, "dtype", None) for side in (x, weight)]
    are_float = all(isinstance(dtype, mx.Dtype) and dtype in FLOATS for dtype in dtypes)
    if not are_float or x.dtype == weight.dtype:
        return x
    return x.astype(mx.float64 if mx.float64 in dtypes else mx.float32)


def linear(x: SparseTensor, weight: AnyWeight, bias: mx.array | None = None) -> SparseTensor:
    """Mix the channels of each voxel: ``feats @ weight.T + bias``.

    Args:
        x: A sparse tensor with ``C_in`` channels.
        weight: A ``(C_out, C_in)`` array, or a `QuantizedWeight` with one tap. A float dtype other
            than that of the features promotes the result, as in ``@``.
        bias: A ``(C_out,)`` vector to add, or None.

    Returns:
        A tensor with ``C_out`` channels on the coordinates of ``x``.
    """
    layout_of(x)
    return project(_promoted(x, weight), weight, bias)


def linear_features(x: mx.array, weight: AnyWeight, bias: mx.array | None = None) -> mx.array:
    """Compute ``x @ weight.T + bias`` for a plain array, with the kernel that `linear` uses.

    Args:
        x: An ``(N, C_in)`` array.
        weight: A ``(C_out, C_in)`` array, or a `QuantizedWeight` with one tap. A float dtype other
            than that of the features promotes the result, as in ``@``.
        bias: A ``(C_out,)`` vector to add, or None.

    Returns:
        An ``(N, C_out)`` array.
    """
    require_matrix(x)
    return project(_promoted(x, weight), weight, bias)
