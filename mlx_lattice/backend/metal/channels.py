"""Per-channel maps and statistics, by the shaders of ``channels.metal``."""

import functools

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, absent, ceil_div, optional
from mlx_lattice.backend.mlx_internals import sum_in_fixed_order
from mlx_lattice.backend.structures import Epilogue

_AFFINE = Shader("channels", "channel_affine")
_COMBINE = Shader("channels", "channel_combine")
_SUMS = Shader("channels", "channel_sums")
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


def _dtypes(cotangent: mx.array, *others: MaybeArray) -> tuple[mx.Dtype, ...]:
    """The dtype of each operand; an absent one takes the cotangent's."""
    return cotangent.dtype, *((cotangent if x is None else x).dtype for x in others)


def _sums(
    cotangent: mx.array, gate: MaybeArray, values: MaybeArray, center: MaybeArray
) -> tuple[mx.array, mx.array]:
    n_rows, channels = cotangent.shape
    quads = ceil_div(channels, 4)
    n_splits = _count_splits(n_rows, quads)
    rows = map(optional, (cotangent, gate, values), _dtypes(cotangent, gate, values))
    (partials,) = _SUMS(
        inputs=[*rows, optional(center, mx.float32)],
        sizes=[n_rows, channels, n_splits, *(x is not None for x in (gate, values, center))],
        threads=(quads, n_splits),
        outputs=[((n_splits, 2, channels), mx.float32)],
    )
    total, spread = mx.split(sum_in_fixed_order(partials).flatten(), 2)
    return total, spread


def channel_sums(
    cotangent: mx.array, gate: MaybeArray, values: MaybeArray, center: MaybeArray
) -> tuple[mx.array, mx.array]:
    others = _dtypes(cotangent, gate, values)[1:]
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
    rows = map(optional, (cotangent, gate, values), _dtypes(cotangent, gate, values))
    return _COMBINE(
        inputs=[*rows, *(optional(x, mx.float32) for x in (scale, center, slope, shift))],
        sizes=[channels, *(x is not None for x in (gate, scale, values, center))],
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
    others = _dtypes(cotangent, gate, values)[1:]
    run = trusted("channel_combine", (_COMBINE,), _combine, cotangent.dtype, others=others)
    return run(cotangent, gate, scale, values, center, slope, shift)
