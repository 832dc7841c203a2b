"""A weight in the order in which the product reads it, by the shaders of ``weights.metal``.

It is arranged afresh for each product. That takes one pass over the weight, and nothing is kept
that could outlive its value.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_lattice.backend.metal.shader import (
    SIMD_WIDTH,
    Outputs,
    Settings,
    Shader,
    ceil_div,
    launch_settings,
)
from mlx_lattice.backend.structures import PackedWeight, Weight

SHADERS = _FLOATS, _CODES = Shader("weights", "arrange_floats"), Shader("weights", "arrange_codes")

BLOCK = 16
"""Weights are arranged in blocks of this many input and output channels."""


class Arrangement(NamedTuple):
    """The launch that arranges the weights of one shape. Get one from `arrangement`."""

    sizes: tuple[int, ...]
    threads: tuple[int, int]
    outputs: Outputs
    for_floats: Settings

    def __call__(self, weight: Weight) -> mx.array:
        if not isinstance(weight, PackedWeight):
            return _FLOATS.run([weight], self.for_floats)[0]
        sizes, threads, outputs, _ = self
        scales, n_groups = weight.scales, weight.scales.shape[2 if weight.shape[1] == 1 else 1]
        return _CODES(
            inputs=[weight.words, scales, weight.biases.astype(scales.dtype)],
            sizes=(*sizes, weight.bits, weight.group_size, n_groups, weight.transposed),
            template={"W": scales.dtype},
            threads=threads,
            outputs=outputs,
        )[0]


def arrangement(
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    widths: tuple[int, ...],
    pitch: int,
    columns: int,
    flipped: bool,
    for_tensor_ops: bool,
) -> Arrangement:
    """What rounds a weight to ``dtype``, and lays it out in tiles of ``columns`` output channels.

    Args:
        shape: Of the weight.
        dtype: Of the features.
        widths: Of the four parts of the features.
        pitch: The input channels of a tap, with their padding.
        columns: A multiple of `BLOCK`.
        flipped: Whether the table's taps run backwards.
        for_tensor_ops: Whose lanes hold other lines than those of ``simdgroup_matrix``.
    """
    out_channels, volume, _ = shape
    n_steps, n_blocks = ceil_div(volume * pitch, BLOCK), columns // BLOCK
    all_blocks = ceil_div(out_channels, columns) * n_blocks
    sizes = (
        out_channels,
        volume,
        flipped,
        pitch,
        n_steps * BLOCK,
        n_blocks,
        for_tensor_ops,
        *widths,
    )
    threads, outputs = (
        (n_steps * SIMD_WIDTH, all_blocks),
        [((all_blocks, n_steps, BLOCK**2), dtype)],
    )
    return Arrangement(sizes, threads, outputs, launch_settings(sizes, threads, outputs))
