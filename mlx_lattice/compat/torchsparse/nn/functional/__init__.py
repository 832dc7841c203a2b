"""Functions of a sparse tensor."""

from typing import Any

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat.nn.functional import leaky_relu as _leaky_relu, relu as _relu, silu as _silu
from mlx_lattice.compat.torchsparse.nn.functional import conv_config
from mlx_lattice.compat.torchsparse.nn.functional.conv import conv3d
from mlx_lattice.compat.torchsparse.nn.functional.conv_config import Dataflow
from mlx_lattice.compat.torchsparse.tensor import SparseTensor, as_sparse
from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, PerAxis, per_axis, require_choice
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
    """Apply ``max(x, 0)`` to each feature.

    Args:
        input: A sparse tensor.
        inplace: Whether to change the tensor in place, which is the default.
    """
    return _relu(input, inplace)


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """Apply ``x · sigmoid(x)`` to each feature.

    Args:
        input: A sparse tensor.
        inplace: Whether to change the tensor in place, which is the default.
    """
    return _silu(input, inplace)


def leaky_relu(
    input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True
) -> SparseTensor:
    """Multiply the negative features by a slope, and keep the others.

    Args:
        input: A sparse tensor.
        negative_slope: The slope below 0.
        inplace: Whether to change the tensor in place, which is the default.
    """
    return _leaky_relu(input, negative_slope, inplace)


def _global_pool(inputs: SparseTensor, mode: PoolMode) -> mx.array:
    x = as_sparse(inputs).native
    return ops.global_pool(x, mode=mode, batch_size=None if x.batch_counts else x.batch_size)


def global_avg_pool(inputs: SparseTensor) -> mx.array:
    """Average all the voxels of each batch item, giving a ``(B, C)`` array.

    Args:
        inputs: A sparse tensor with ``C`` channels and ``B`` batch items.
    """
    return _global_pool(inputs, "avg")


def global_max_pool(inputs: SparseTensor) -> mx.array:
    """Take the maximum over all the voxels of each batch item, giving a ``(B, C)`` array.

    Args:
        inputs: A sparse tensor with ``C`` channels and ``B`` batch items.
    """
    return _global_pool(inputs, "max")


def spcrop(
    input: SparseTensor, coords_min: PerAxis | None = None, coords_max: PerAxis | None = None
) -> SparseTensor:
    """Keep the voxels inside a box.

    Args:
        input: A sparse tensor.
        coords_min: The lowest cell to keep. The default is no limit.
        coords_max: The first cell past the box. The default is no limit.
    """
    x = as_sparse(input)
    ends = None if coords_max is None else per_axis(coords_max, 3, name="coords_max")
    low = INT32_MIN if coords_min is None else coords_min
    high = INT32_MAX if ends is None else [end - 1 for end in ends]
    return x.with_native(ops.crop(x.native, min_coord=low, max_coord=high))


def set_kmap_mode(kmap_mode: str) -> None:
    """Check the name of a mode. As in TorchSparse 2.1, layers read only their `ConvConfig`.

    Args:
        kmap_mode: ``"hashmap_on_the_fly"`` or ``"hashmap"``. It has no effect.
    """
    require_choice(kmap_mode, conv_config.KMAP_MODES, "kmap_mode")


def set_downsample_mode(downsample_mode: str) -> None:
    """Check the name of a mode. As in TorchSparse 2.1, layers read only their `ConvConfig`.

    Args:
        downsample_mode: ``"spconv"`` or ``"minkowski"``. It has no effect.
    """
    require_choice(downsample_mode, conv_config.DOWNSAMPLE_MODES, "downsample_mode")


def set_conv_mode(conv_mode: Any) -> None:
    """Do nothing. This exists so that programs that call it still run.

    Args:
        conv_mode: Has no effect.
    """
