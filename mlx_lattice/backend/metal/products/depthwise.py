"""Depthwise convolution and its weight gradient, by the shaders of ``depthwise.metal``."""

import mlx.core as mx

from mlx_lattice.backend.metal.schedule import ACCESS_COST, joined, launch_ranges, table_of
from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, Shader, ceil_div, optional
from mlx_lattice.backend.mlx_internals import sum_in_fixed_order
from mlx_lattice.backend.structures import KernelMap

_DEPTHWISE = Shader("depthwise", "depthwise")
_DEPTHWISE_GRADIENT = Shader("depthwise", "depthwise_weight_gradient")

# Splitting a sum until there are this many SIMD groups fills the largest GPU.
_BUSY_SIMD_GROUPS = 4096
_MIN_ROWS_PER_SPLIT = 128


def _work_per_row(volume: int, channels: int) -> int:
    """For each tap, a thread reads a link and two quads; a partial quad is up to three reads."""
    return ACCESS_COST * volume * (3 * (channels // 4) + 2 * (channels % 4) + 2)


def _count_splits(n_rows: int, simd_groups_each: int) -> int:
    return max(1, min(_BUSY_SIMD_GROUPS // simd_groups_each, n_rows // _MIN_ROWS_PER_SPLIT))


def _depthwise(
    feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None
) -> mx.array:
    (volume, channels), (table, flipped) = weight.shape, table_of(kernel_map)

    def multiply(rows: range) -> mx.array:
        return _DEPTHWISE(
            inputs=[feats, weight, table, optional(shift, mx.float32)],
            sizes=[rows.start, channels, volume, flipped, shift is not None],
            threads=(ceil_div(channels, 4), len(rows)),
            outputs=[((len(rows), channels), feats.dtype)],
        )[0]

    ranges = launch_ranges(kernel_map.n_out, _work_per_row(volume, channels))
    return joined([multiply(rows) for rows in ranges])


def depthwise(
    feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None
) -> mx.array:
    run = trusted("depthwise", (_DEPTHWISE,), _depthwise, feats.dtype)
    return run(feats, weight, kernel_map, shift)


def _depthwise_weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
) -> mx.array:
    volume, channels = kernel_map.volume, feats.shape[1]
    quads, (table, flipped) = ceil_div(channels, 4), table_of(kernel_map)

    def partials(rows: range) -> mx.array:
        n_splits = _count_splits(len(rows), ceil_div(volume * quads, SIMD_WIDTH))
        return _DEPTHWISE_GRADIENT(
            inputs=[feats, cotangent.astype(feats.dtype), table],
            sizes=[rows.start, len(rows), channels, volume, flipped, n_splits],
            threads=(quads, n_splits * volume),
            outputs=[((n_splits, volume, channels), mx.float32)],
        )[0]

    ranges = launch_ranges(kernel_map.n_out, _work_per_row(volume, channels))
    sums = [sum_in_fixed_order(partials(rows)) for rows in ranges]
    return sum(sums[1:], sums[0])


def depthwise_weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
) -> mx.array:
    kernel, shaders = "depthwise_weight_gradient", (_DEPTHWISE_GRADIENT,)
    run = trusted(kernel, shaders, _depthwise_weight_gradient, feats.dtype)
    return run(feats, cotangent, kernel_map)
