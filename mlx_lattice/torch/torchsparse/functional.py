"""``torchsparse.nn.functional``."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as dense

from mlx_lattice.compat.torchsparse.nn import functional as compat
from mlx_lattice.compat.torchsparse.nn.functional import (
    Dataflow,
    set_conv_mode,
    set_downsample_mode,
    set_kmap_mode,
)
from mlx_lattice.compat.torchsparse.nn.functional.conv_config import (
    clear_global_conv_config,
    get_default_conv_config,
    get_global_conv_config,
    set_global_conv_config,
)
from mlx_lattice.torch.adapter import Operand, call, lifted, operand
from mlx_lattice.torch.torchsparse.points import (
    calc_ti_weights,
    get_kernel_offsets,
    spcount,
    spdevoxelize,
    sphash,
    sphashquery,
    spvoxelize,
)
from mlx_lattice.torch.torchsparse.tensor import SparseTensor

__all__ = [
    "Dataflow",
    "calc_ti_weights",
    "clear_global_conv_config",
    "conv3d",
    "fapply",
    "get_default_conv_config",
    "get_global_conv_config",
    "get_kernel_offsets",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "set_conv_mode",
    "set_downsample_mode",
    "set_global_conv_config",
    "set_kmap_mode",
    "silu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
]

global_avg_pool = lifted(compat.global_avg_pool, is_linear=True)
global_max_pool = lifted(compat.global_max_pool)
spcrop = lifted(compat.spcrop, is_linear=True)


def conv3d(
    input: SparseTensor,
    weight: torch.Tensor,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """Convolve a sparse tensor; see `mlx_lattice.compat.torchsparse.nn.functional.conv3d`."""
    # The backward pass needs the settings as they are now.
    chosen = config or get_global_conv_config() or get_default_conv_config()
    window = (stride, padding, dilation, copy.copy(chosen), transposed, generative)
    arguments = (input, Operand(weight), kernel_size, operand(bias), *window)
    return call(compat.conv3d, arguments, is_product=True)


def fapply(input: SparseTensor, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> SparseTensor:
    """Apply a function to the features of a sparse tensor, and keep its coordinates."""
    return input.replace_feature(fn(input.feats, *args, **kwargs))


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """Apply ``max(x, 0)`` to each feature."""
    return fapply(input, dense.relu, inplace=inplace)


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """Apply ``x · sigmoid(x)`` to each feature."""
    return fapply(input, dense.silu, inplace=inplace)


def leaky_relu(
    input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True
) -> SparseTensor:
    """Multiply the negative features by a slope, and keep the others."""
    return fapply(input, dense.leaky_relu, negative_slope, inplace=inplace)
