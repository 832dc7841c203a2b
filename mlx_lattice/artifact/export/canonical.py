"""Any convolution of ours as the format's: a cube of taps, ungrouped, in ``conv3d_o_xyz_i``."""

import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.artifact.format.dialect import PACKED_PARTS
from mlx_lattice.core import KernelSpec, QuantizedWeight
from mlx_lattice.core.quantized import AnyWeight, taps_of
from mlx_lattice.engine.kernel import window_of


def storable(weight: AnyWeight, dtype: mx.Dtype) -> AnyWeight:
    """``weight`` as features of ``dtype`` see it, in a type that artifacts hold."""
    if not isinstance(weight, QuantizedWeight):
        return weight.astype(dtype)
    if weight.scales.dtype != mx.bfloat16:
        return weight
    scales, biases = weight.scales.astype(mx.float32), weight.biases.astype(mx.float32)
    return dataclasses.replace(weight, scales=scales, biases=biases)


def enclosing_cube(spec: KernelSpec, *, transposed: bool) -> tuple[KernelSpec, np.ndarray]:
    """The smallest cube kernel that has every tap of ``spec``, and each tap's number in it."""
    if spec.region == "cube":
        return spec, np.arange(spec.volume)
    cells = (window_of(spec, transposed=transposed).offsets + spec.padding) // spec.dilation
    first, last = cells.min(axis=0), cells.max(axis=0)
    while True:
        size = last - first + 1
        centre = 0 if transposed else size % 2 * (size // 2)
        padding = spec.padding - (first + centre) * spec.dilation
        if padding.min() >= 0:
            break
        first -= padding < 0  # Padding shifts only one way; the other takes unused taps.
    cube = KernelSpec(size.tolist(), spec.stride, padding.tolist(), spec.dilation)
    return cube, np.ravel_multi_index(tuple((cells - first).T), size)


def _placed(by_tap: mx.array, places: np.ndarray, volume: int) -> mx.array:
    sources = np.full(volume, len(places))
    sources[places] = np.arange(len(places))
    return mx.concatenate([by_tap, mx.zeros_like(by_tap[:1])])[mx.array(sources)]


def cube_weight(
    weight: AnyWeight, spec: KernelSpec, groups: int, cube: KernelSpec, places: np.ndarray
) -> AnyWeight:
    """A weight of equal effect on ``cube``, with zeros for absent taps and between groups."""
    if isinstance(weight, QuantizedWeight) and groups == 1:
        if spec.volume == cube.volume and (spec.region == "cube" or spec.volume == 1):
            return weight
        if spec.volume > 1:  # One tap is packed along other axes.
            parts: dict[str, Any] = {
                part: _placed(getattr(weight, part), places, cube.volume) for part in PACKED_PARTS
            }
            parts |= {"kernel_size": cube.size, "layout": "dense_5d"}
            return dataclasses.replace(weight, **parts)
    taps = taps_of(weight, spec)
    dense = taps if isinstance(taps, mx.array) else taps.unpack()
    out_channels, _, reads = dense.shape
    if groups > 1:
        owner = mx.arange(out_channels)[:, None] // (out_channels // groups)
        is_own = owner == mx.arange(reads * groups) // reads
        dense = mx.where(is_own[:, None], mx.tile(dense, (1, 1, groups)), 0)
    if spec.region != "cube":
        dense = _placed(dense.swapaxes(0, 1), places, cube.volume).swapaxes(0, 1)
    return dense.reshape(out_channels, *cube.size, -1)
