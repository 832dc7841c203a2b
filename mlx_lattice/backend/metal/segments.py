"""Segment reductions, by the shaders of ``segments.metal``."""

import mlx.core as mx

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, absent, ceil_div, optional
from mlx_lattice.backend.structures import Reduction, Segments

_SHADERS = _SEGMENTS, _CHUNKS, _RUNS = [
    Shader("segments", name) for name in ("reduce_segments", "reduce_chunks", "reduce_runs")
]

# The shaders' SegmentMode.
_MODES = ("sum", "mean", "max", "count_matches", "sum_matches")
_LONGEST_SERIAL_SEGMENT = 343
_MIN_FAN = 16
# Its source and weight, and two quads, of which a partial one is up to three reads.
_ACCESSES_PER_ENTRY = 8


def _fan(segments: Segments) -> int:
    """Entries per chunk and chunks per run, which makes the three stages equally long; or 0."""
    n_entries = segments.sources.size
    if (segments.width or n_entries) <= _LONGEST_SERIAL_SEGMENT:
        return 0
    return max(_MIN_FAN, 1 << (n_entries.bit_length() - 1) // 3)


def _reduce(
    values: mx.array,
    segments: Segments,
    mode: str,
    wanted: mx.array | None = None,
    payload: mx.array | None = None,
) -> mx.array:
    work_per_quad = schedule.ACCESS_COST * _ACCESSES_PER_ENTRY * segments.sources.size
    step = 4 * max(schedule.MAX_WORK_PER_LAUNCH // work_per_quad, 1)
    if values.shape[1] > step:
        # The host does not know the segments' lengths, so too much work is cut by channels.
        pieces = []
        for start in range(0, values.shape[1], step):
            some = slice(start, start + step)
            others = (x if x is None else x[:, some] for x in (wanted, payload))
            pieces.append(_reduce(values[:, some], segments, mode, *others))
        return mx.concatenate(pieces, axis=1)
    dtype, channels, fan = values.dtype, values.shape[1], _fan(segments)
    quads, mode_number = ceil_div(channels, 4), _MODES.index(mode)
    weights = segments.weights if mode in ("sum", "mean") else None
    inputs = [
        values,
        segments.offsets,
        segments.sources,
        optional(weights, mx.float32),
        optional(wanted, dtype),
        optional(payload, mx.float32),
    ]
    sizes = [mode_number, weights is not None, channels, fan]
    chunks = runs = absent(mx.float32)
    if fan:
        n_chunks = segments.sources.size // fan
        n_runs = n_chunks // fan
        (chunks,) = _CHUNKS(
            inputs=inputs,
            sizes=[*sizes, segments.n_out],
            template={"T": dtype},
            threads=(quads, n_chunks),
            outputs=[((n_chunks, quads, 5), mx.float32)],
        )
        (runs,) = _RUNS(
            inputs=[chunks],
            sizes=[mode_number, channels, fan],
            threads=(quads, n_runs),
            outputs=[((n_runs, quads, 5), mx.float32)],
        )
    return _SEGMENTS(
        inputs=[*inputs, chunks, runs],
        sizes=sizes,
        template={"T": dtype},
        threads=(quads, segments.n_out),
        outputs=[((segments.n_out, channels), dtype if wanted is None else mx.float32)],
    )[0]


def segment_reduce(values: mx.array, segments: Segments, mode: Reduction) -> mx.array:
    return trusted("segment_reduce", _SHADERS, _reduce, values.dtype)(values, segments, mode)


def _match(
    values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
) -> mx.array:
    mode = "count_matches" if payload is None else "sum_matches"
    return _reduce(values, segments, mode, wanted, payload)


def segment_match(
    values: mx.array, segments: Segments, wanted: mx.array, payload: mx.array | None
) -> mx.array:
    run = trusted("segment_match", _SHADERS, _match, values.dtype)
    return run(values, segments, wanted, payload)
