"""Functions of a sparse tensor."""

from typing import Any

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat.nn.functional import leaky_relu as _leaky_relu, relu as _relu, silu as _silu
from mlx_lattice.compat.torchsparse.nn.functional import conv_config
from mlx_lattice.compat.torchsparse.nn.functional.conv import conv3d
from mlx_lattice.compat.torchsparse.nn.functional.conv_config import Dataflow
from mlx_lattice.compat.torchsparse.tensor import SparseTensor, as_sparse
from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, PerAxis, per_axis
from mlx_lattice.ops.pool import PoolMode

__all__ = [
    "Dataflow",
    "conv3d",
    "conv_config",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "set_conv_mode",
    "set_downsample_mode",
    "set_kmap_mode",
    "silu",
    "spcrop",
]


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """``max(x, 0)``, in place by default."""
    return _relu(input, inplace)


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """``x · sigmoid(x)``, in place by default."""
    return _silu(input, inplace)


def leaky_relu(
    input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True
) -> SparseTensor:
    """``x``, times ``negative_slope`` below 0; in place by default."""
    return _leaky_relu(input, negative_slope, inplace)


def _global_pool(inputs: SparseTensor, mode: PoolMode) -> mx.array:
    x = as_sparse(inputs).native
    return ops.global_pool(x, mode=mode, batch_size=None if x.batch_counts else x.batch_size)


def global_avg_pool(inputs: SparseTensor) -> mx.array:
    """The mean of each batch item, as a ``(B, C)`` array."""
    return _global_pool(inputs, "avg")


def global_max_pool(inputs: SparseTensor) -> mx.array:
    """The maximum of each batch item, as a ``(B, C)`` array."""
    return _global_pool(inputs, "max")


def spcrop(
    input: SparseTensor, coords_min: PerAxis | None = None, coords_max: PerAxis | None = None
) -> SparseTensor:
    """The rows from ``coords_min`` up to, but not including, ``coords_max``."""
    x = as_sparse(input)
    ends = None if coords_max is None else per_axis(coords_max, 3, name="coords_max")
    low = INT32_MIN if coords_min is None else coords_min
    high = INT32_MAX if ends is None else [end - 1 for end in ends]
    return x.with_native(ops.crop(x.native, min_coord=low, max_coord=high))


def _set(name: str, value: str) -> None:
    config = conv_config.get_global_conv_config() or conv_config.ConvConfig()
    config[name] = value
    conv_config.set_global_conv_config(config)


def set_kmap_mode(kmap_mode: str) -> None:
    """Set ``kmap_mode`` in the global `conv_config.ConvConfig`."""
    _set("kmap_mode", kmap_mode)


def set_downsample_mode(downsample_mode: str) -> None:
    """Set ``downsample_mode`` in the global `conv_config.ConvConfig`."""
    _set("downsample_mode", downsample_mode)


def set_conv_mode(conv_mode: Any) -> None:
    """Accepted, with no effect on results."""
