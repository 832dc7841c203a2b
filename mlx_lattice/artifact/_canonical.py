"""Any convolution of ours as the format's: a cube of taps, ungrouped, in ``conv3d_o_xyz_i``."""

import dataclasses

import mlx.core as mx
import numpy as np

from mlx_lattice.core import KernelSpec, QuantizedWeight
from mlx_lattice.core._window import window_of
from mlx_lattice.ops._convolve import AnyWeight, by_taps


def storable(weight: AnyWeight, dtype: mx.Dtype) -> AnyWeight:
    """``weight`` as features of ``dtype`` see it, in a type that artifacts hold."""
    if not isinstance(weight, QuantizedWeight):
        return weight.astype(dtype)
    if weight.scales.dtype != mx.bfloat16:
        return weight
    scales, biases = weight.scales.astype(mx.float32), weight.biases.astype(mx.float32)
    return dataclasses.replace(weight, scales=scales, biases=biases)


def canonical_kernel(
    weight: AnyWeight, spec: KernelSpec, groups: int, *, transposed: bool
) -> tuple[AnyWeight, KernelSpec]:
    """A weight and kernel of equal effect. Groups and absent taps become zeros, unpacked."""
    if isinstance(weight, QuantizedWeight) and spec.region == "cube" and groups == 1:
        return weight, spec
    taps = by_taps(weight, spec)
    dense = taps if isinstance(taps, mx.array) else taps.unpack()
    out_channels, _, reads = dense.shape
    if groups > 1:
        owner = mx.arange(out_channels)[:, None] // (out_channels // groups)
        is_own = owner == mx.arange(reads * groups) // reads
        dense = mx.where(is_own[:, None], mx.tile(dense, (1, 1, groups)), 0)
    if spec.region == "cube":
        return dense.reshape(out_channels, *spec.size, -1), spec

    cells = (window_of(spec, transposed=transposed).offsets + spec.padding) // spec.dilation
    padding = np.array(spec.padding)
    if transposed:
        first = np.minimum(cells.min(axis=0), 0)
        size, padding = cells.max(axis=0) - first + 1, padding - first * spec.dilation
    else:
        first = -np.abs(cells).max(axis=0)
        size = 1 - 2 * first
    cube = mx.zeros((out_channels, int(size.prod()), dense.shape[2]), dense.dtype)
    cube[:, mx.array(np.ravel_multi_index(tuple((cells - first).T), size))] = dense
    spec = KernelSpec(size.tolist(), spec.stride, padding.tolist(), spec.dilation)
    return cube.reshape(out_channels, *spec.size, -1), spec
