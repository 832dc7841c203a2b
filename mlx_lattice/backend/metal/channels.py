"""Per-channel maps and statistics, by the shaders of ``channels.metal``."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, absent, ceil_div, optional
from mlx_lattice.backend.mlx_internals import sum_in_fixed_order
from mlx_lattice.backend.structures import Epilogue

_AFFINE = Shader("channels", "channel_affine")
_COMBINE = Shader("channels", "channel_combine")
_SUMS = Shader("channels", "channel_sums")
_NORM = Shader("channels", "merge_norm_sums")
_MOMENTS = _SPLIT, _MERGE = Shader("channels", "split_moments"), Shader("channels", "merge_moments")

# With a bit for each of `Epilogue.arrays`, these are the shaders' EpilogueStep.
_ACTIVATIONS = {None: 0, "relu": 64, "silu": 128}

_BUSY_THREADS = 1 << 16
_MAX_SPLITS = 4096
_MIN_ROWS_PER_SPLIT = 16

MaybeArray = mx.array | None


@functools.lru_cache(maxsize=64)
def _bits_of(eps: float | None) -> int:
    return int(np.float32(eps or 0).view(np.int32))


def vector_dtype(epilogue: Epilogue, dtype: mx.Dtype) -> mx.Dtype:
    """The one dtype in which to bind the vectors: ``dtype`` if they all have it, else float32."""
    if dtype != mx.float32:
        for vector in epilogue.arrays()[1:]:
            if vector is not None and vector.dtype != dtype:
                return mx.float32
    return dtype


def epilogue_operands(
    epilogue: Epilogue, dtype: mx.Dtype, vectors: mx.Dtype
) -> tuple[list[mx.array], tuple[int, int]]:
    """The arrays and the sizes of the shaders' `EpilogueOperands`."""
    arrays, steps = [absent(dtype), *[absent(vectors)] * 5], _ACTIVATIONS[epilogue.activation]
    for index, array in enumerate(epilogue.arrays()):
        if array is not None:
            arrays[index] = array.astype(vectors if index else dtype)
            steps += 1 << index
    return arrays, (steps, _bits_of(epilogue.eps))


def _count_splits(n_rows: int, quads: int) -> int:
    return max(1, min(_BUSY_THREADS // quads, _MAX_SPLITS, n_rows // _MIN_ROWS_PER_SPLIT))


def _affine(vectors: mx.Dtype, values: mx.array, epilogue: Epilogue) -> mx.array:
    n_rows, channels = values.shape
    tail, steps = epilogue_operands(epilogue, values.dtype, vectors)
    return _AFFINE(
        inputs=[values, *tail],
        sizes=[channels, *steps],
        template={"T": values.dtype, "V": vectors},
        threads=(ceil_div(channels, 4), n_rows),
        outputs=[(values.shape, values.dtype)],
    )[0]


def channel_affine(values: mx.array, epilogue: Epilogue) -> mx.array:
    vectors = vector_dtype(epilogue, values.dtype)
    run = functools.partial(_affine, vectors)
    return trusted("channel_affine", (_AFFINE,), run, values.dtype, vectors=vectors)(
        values, epilogue
    )


def _moments(values: mx.array) -> tuple[mx.array, mx.array]:
    n_rows, channels = values.shape
    quads = ceil_div(channels, 4)
    n_splits = _count_splits(n_rows, quads)
    sizes = [n_rows, channels, n_splits]
    (partials,) = _SPLIT(
        inputs=[values],
        sizes=sizes,
        threads=(quads, n_splits),
        outputs=[((n_splits, 2, channels), mx.float32)],
    )
    mean, variance = _MERGE.by_simd_groups(
        quads, inputs=[values, partials], sizes=sizes, outputs=[((channels,), mx.float32)] * 2
    )
    return mean, variance


def channel_moments(values: mx.array) -> tuple[mx.array, mx.array]:
    return trusted("channel_moments", _MOMENTS, _moments, values.dtype)(values)


def _rows(cotangent: mx.array, gate: MaybeArray, values: MaybeArray) -> list[mx.array]:
    """The operands to bind; an absent one takes the cotangent's dtype."""
    spare = absent(cotangent.dtype)
    return [cotangent, spare if gate is None else gate, spare if values is None else values]


def _other_dtypes(*operands: Any) -> tuple[mx.Dtype, mx.Dtype]:
    _, gate, values = _rows(*operands)
    return gate.dtype, values.dtype


def _partial_sums(
    cotangent: mx.array, gate: MaybeArray, values: MaybeArray, center: MaybeArray
) -> mx.array:
    n_rows, channels = cotangent.shape
    quads = ceil_div(channels, 4)
    n_splits = _count_splits(n_rows, quads)
    return _SUMS(
        inputs=[*_rows(cotangent, gate, values), optional(center, mx.float32)],
        sizes=(
            n_rows,
            channels,
            n_splits,
            gate is not None,
            values is not None,
            center is not None,
        ),
        threads=(quads, n_splits),
        outputs=[((n_splits, 2, channels), mx.float32)],
    )[0]


def _sums(*operands: Any) -> tuple[mx.array, mx.array]:
    total, spread = mx.split(sum_in_fixed_order(_partial_sums(*operands)).flatten(), 2)
    return total, spread


def channel_sums(
    cotangent: mx.array, gate: MaybeArray, values: MaybeArray, center: MaybeArray
) -> tuple[mx.array, mx.array]:
    others = _other_dtypes(cotangent, gate, values)
    run = trusted("channel_sums", (_SUMS,), _sums, cotangent.dtype, others=others)
    return run(cotangent, gate, values, center)


def _combine(
    cotangent: mx.array,
    gate: MaybeArray,
    scale: MaybeArray,
    values: MaybeArray,
    center: MaybeArray,
    slope: MaybeArray,
    shift: MaybeArray,
) -> mx.array:
    n_rows, channels = cotangent.shape
    vectors = [optional(vector, mx.float32) for vector in (scale, center, slope, shift)]
    return _COMBINE(
        inputs=_rows(cotangent, gate, values) + vectors,
        sizes=[channels, *[x is not None for x in (gate, scale, values, center)]],
        threads=(ceil_div(channels, 4), n_rows),
        outputs=[(cotangent.shape, cotangent.dtype)],
    )[0]


def channel_combine(
    cotangent: mx.array,
    gate: MaybeArray,
    scale: MaybeArray,
    values: MaybeArray,
    center: MaybeArray,
    slope: MaybeArray,
    shift: MaybeArray,
) -> mx.array:
    others = _other_dtypes(cotangent, gate, values)
    run = trusted("channel_combine", (_COMBINE,), _combine, cotangent.dtype, others=others)
    return run(cotangent, gate, scale, values, center, slope, shift)


def _norm_gradient(
    cotangent: mx.array, gate: MaybeArray, values: mx.array, norm: Epilogue
) -> Sequence[mx.array]:
    (n_rows, channels), center = values.shape, norm.center
    partials = _partial_sums(cotangent, gate, values, center)
    of_scale, of_shift, gain, slope, shift = _NORM.by_simd_groups(
        ceil_div(channels, 4),
        inputs=[partials, optional(norm.variance, mx.float32), optional(norm.scale, mx.float32)],
        sizes=(n_rows, channels, len(partials), norm.scale is not None, _bits_of(norm.eps)),
        outputs=[((channels,), mx.float32)] * 5,
    )
    return _combine(cotangent, gate, gain, values, center, slope, shift), of_scale, of_shift


def batch_norm_gradient(
    cotangent: mx.array, gate: MaybeArray, values: mx.array, norm: Epilogue
) -> Sequence[mx.array]:
    shaders, others = (_NORM, _SUMS, _COMBINE), _other_dtypes(cotangent, gate, values)
    run = trusted("batch_norm_gradient", shaders, _norm_gradient, cotangent.dtype, others=others)
    return run(cotangent, gate, values, norm)
