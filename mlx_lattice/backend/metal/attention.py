"""Attention within groups, by the shaders of ``attention.metal`` or by MLX's fused kernel."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.launch import has_runner
from mlx_lattice.backend.metal.segments import segment_reduce
from mlx_lattice.backend.metal.selfcheck import Kernel, trusted
from mlx_lattice.backend.metal.shader import (
    SIMD_WIDTH,
    SIMDS_PER_GROUP,
    Outputs,
    Shader,
    ceil_div,
    optional,
)
from mlx_lattice.backend.mlx_internals import FUSED_HEAD_WIDTHS, settle, sum_in_fixed_order
from mlx_lattice.backend.primitives.attention import key_entries, query_entries
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.reference.attention import by_head, chunks, in_row_order
from mlx_lattice.backend.structures import Attended, Groups, Scoring, Segments

_FORWARD = Shader("attention", "attention")
_OF_QUERIES = Shader("attention", "attention_query_gradient")
_OF_KEYS = Shader("attention", "attention_key_gradient")

_BLOCK, _STRIP = 16, 8
# A wider head does not fit a SIMD group's registers, and MLX's matrix product suits it well.
_WIDEST_HEAD = 128
# The keys' gradient has twice the products of the forward pass, and its reads take longer still.
_COST = 6
# A pair reads two cells and a bias for each axis of a table, and the gradient adds to that bias.
_COST_OF_AN_AXIS = 12 * schedule.ACCESS_COST
# MLX's kernel takes groups of one size at a time, and 32 keys a step.
_MOST_FUSED_SHAPES, _FEWEST_FUSED_KEYS = 16, 32


def _widths(keys: mx.array, values: mx.array, scoring: Scoring) -> tuple[int, int]:
    return keys.shape[1] // scoring.heads, values.shape[1] // scoring.heads


def _variant(keys: mx.array, values: mx.array, scoring: Scoring) -> dict[str, Any]:
    widths = _widths(keys, values, scoring)
    blocks = ceil_div(max(widths), _BLOCK)
    return {
        "T": values.dtype,
        "BLOCKS": blocks,
        "STRIPS": 2 if blocks <= 2 else 1,
        "WHOLE": not any(width % 4 for width in widths),
        "EXTRAS": scoring.table is not None or scoring.dropout > 0,
    }


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _owners(side: Segments) -> mx.array:
    return side.owners


def _in_turn(pieces: list[Any]) -> list[Any]:
    """Start each of several launches as a command of its own, whose time is what macOS limits.

    MLX ends a command after large arrays, but attention does much work on small ones.
    """
    for piece in pieces if len(pieces) > 1 else ():
        settle(piece)
    return pieces


def _launches(
    shader: Shader,
    operands: Sequence[mx.array],
    groups: Groups,
    scoring: Scoring,
    outputs: Sequence[tuple[int, mx.Dtype]],
) -> list[list[mx.array]]:
    """Each output, of so many channels for each entry, in one piece from each launch."""
    queries, keys, values, *others = operands
    by_keys, has_table = shader is _OF_KEYS, scoring.table is not None
    own, other = (groups.keys, groups.queries) if by_keys else (groups.queries, groups.keys)
    axes = 0 if scoring.cells is None else scoring.cells.shape[1]
    reach = 0 if scoring.table is None else len(scoring.table) // axes // 2
    inputs = [
        *(queries, keys, values),
        *map(optional, scoring[2:4], (mx.float32, mx.int32)),
        optional(scoring.seed, mx.uint32),
        *(own.offsets, own.sources, own.cached(_owners), other.offsets, other.sources),
        *others,
    ]
    sizes = [own.n_out, scoring.heads, *_widths(keys, values, scoring), _bits(scoring.scale)]
    sizes += [axes, reach, scoring.threshold, _bits(1 / (1 - scoring.dropout))]
    template = _variant(keys, values, scoring)

    def run(entries: range) -> list[mx.array]:
        slabs = ceil_div(len(entries), _STRIP * template["STRIPS"])
        shapes: Outputs = [((len(entries), n) if n else (1,), dtype) for n, dtype in outputs]
        return shader(
            inputs=inputs,
            sizes=[entries.start, entries.stop, *sizes],
            template=template,
            threads=(slabs * SIMD_WIDTH, scoring.heads),
            group=SIMDS_PER_GROUP * SIMD_WIDTH,
            outputs=shapes,
            fill=0 if has_table and shader is _OF_QUERIES else None,
        )

    longest = other.sources.size
    if groups.bounds is not None:
        longest = max(shape[not by_keys] for shape in groups.shapes)
    work = _COST * longest * scoring.heads * 2 * _BLOCK * template["BLOCKS"]
    work += _COST_OF_AN_AXIS * axes * longest * scoring.heads
    pieces = _in_turn(list(map(run, schedule.launch_ranges(own.sources.size, work))))
    return [list(each) for each in zip(*pieces, strict=True)]


def _by_row(pieces: list[mx.array], entries: Segments) -> mx.array:
    return segment_reduce(mx.concatenate(pieces), entries, "sum")


def _forward(
    queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
) -> Attended:
    outputs = [(values.shape[1], values.dtype), (scoring.heads, mx.float32)]
    found = _launches(_FORWARD, (queries, keys, values), groups, scoring, outputs)
    return Attended(*(_by_row(pieces, query_entries(groups)) for pieces in found))


def _gradient(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    groups: Groups,
    scoring: Scoring,
    attended: Attended,
    cotangent: mx.array,
) -> list[mx.array]:
    given = (queries, keys, values, cotangent, attended.log_totals)
    like_keys, like_values = ((side.shape[1], values.dtype) for side in (keys, values))
    table_size = 0 if scoring.table is None else scoring.table.size
    outputs = [like_keys, (scoring.heads, mx.float32), (table_size, mx.float32)]
    of_queries, drifts, of_tables = _launches(
        _OF_QUERIES, (*given, attended.out), groups, scoring, outputs
    )
    of_known = _launches(
        _OF_KEYS, (*given, mx.concatenate(drifts)), groups, scoring, [like_keys, like_values]
    )
    found = [_by_row(of_queries, query_entries(groups))]
    found += [_by_row(pieces, key_entries(groups)) for pieces in of_known]
    if table_size:
        found.append(sum_in_fixed_order(mx.concatenate(of_tables)).reshape(scoring.heads, -1).T)
    return found


def _trusted(
    kernel: str,
    shaders: Sequence[Shader],
    run: Kernel,
    variant: dict[str, Any],
    groups: Groups,
) -> Kernel:
    width = _BLOCK * variant["BLOCKS"] - (not variant["WHOLE"])
    # A SIMD group walks through the whole of the other side, alone.
    longest = 0 if groups.bounds is None else max(map(max, groups.shapes), default=0)
    accesses = longest * (variant["BLOCKS"] + 1 + 8 * variant["EXTRAS"])
    if width > _WIDEST_HEAD or accesses > schedule.MAX_ACCESSES_PER_THREAD:
        return getattr(REFERENCE, kernel)
    sizes = {"width": width, "value_width": width, "extras": variant["EXTRAS"]}
    return trusted(kernel, shaders, run, variant["T"], **sizes)


def attention_forward(
    queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
) -> Attended:
    run = _trusted(
        "attention_forward", [_FORWARD], _forward, _variant(keys, values, scoring), groups
    )
    return run(queries, keys, values, groups, scoring)


def attention_gradient(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    groups: Groups,
    scoring: Scoring,
    attended: Attended,
    cotangent: mx.array,
) -> list[mx.array]:
    variant = _variant(keys, values, scoring)
    run = _trusted("attention_gradient", [_OF_QUERIES, _OF_KEYS], _gradient, variant, groups)
    return run(queries, keys, values, groups, scoring, attended, cotangent)


def _suits_mlx(keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring) -> bool:
    width, value_width = _widths(keys, values, scoring)
    return (
        width == value_width
        and width in FUSED_HEAD_WIDTHS
        and not _variant(keys, values, scoring)["EXTRAS"]
        and groups.bounds is not None
        and len(groups.shapes) <= _MOST_FUSED_SHAPES
        and min(n_keys for _, n_keys in groups.shapes) >= _FEWEST_FUSED_KEYS
    )


def attention(
    queries: mx.array, keys: mx.array, values: mx.array, groups: Groups, scoring: Scoring
) -> mx.array:
    if has_runner() or not _suits_mlx(keys, values, groups, scoring):
        return attention_forward(queries, keys, values, groups, scoring).out
    parts = list(chunks(groups, schedule.MAX_WORK_PER_LAUNCH // (_COST * keys.shape[1])))
    pieces = [
        mx.fast.scaled_dot_product_attention(
            by_head(queries, part.queries, scoring.heads),
            *(by_head(side, part.keys, scoring.heads) for side in (keys, values)),
            scale=scoring.scale,
        )
        for part in parts
    ]
    return in_row_order(_in_turn(pieces), parts, len(queries))
