"""Convolutions and their weight gradients, by ``gemm.metal`` and ``depthwise.metal``."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.channels import epilogue_operands, vector_dtype
from mlx_lattice.backend.metal.launch import has_runner
from mlx_lattice.backend.metal.schedule import SLAB, launch_ranges, schedule_of, table_of
from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, Shader, absent, ceil_div, optional
from mlx_lattice.backend.metal.tiles import GemmVariant, Tile, tile_for
from mlx_lattice.backend.mlx_internals import sum_in_fixed_order
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.structures import Epilogue, KernelMap, PackedWeight, Weight

_GEMM = Shader("gemm", "gather_gemm")
_GRADIENT = Shader("gemm", "weight_gradient")
_DEPTHWISE = Shader("depthwise", "depthwise")
_DEPTHWISE_GRADIENT = Shader("depthwise", "depthwise_weight_gradient")

_MAX_PARTS = 4
_FEW_CHANNELS = 4
# Splitting a sum until there are this many SIMD groups fills the largest GPU, and bounds the
# partial sums by 32 MB or by the gradient's own size.
_BUSY_SIMD_GROUPS = 4096
_MIN_ROWS_PER_SPLIT = 128
# Memory bounds a depthwise multiply-add, which takes about as long as this many in a matrix.
_DEPTHWISE_COST = 32


def _joined(pieces: list[mx.array]) -> mx.array:
    return pieces[0] if len(pieces) == 1 else mx.concatenate(pieces)


def _total(partials: list[mx.array]) -> mx.array:
    sums = list(map(sum_in_fixed_order, partials))
    return sum(sums[1:], sums[0])


def _count_splits(n_rows: int, simd_groups_each: int) -> int:
    return max(1, min(_BUSY_SIMD_GROUPS // simd_groups_each, n_rows // _MIN_ROWS_PER_SPLIT))


def _are_whole(arrays: Sequence[mx.array]) -> bool:
    """Whether their rows are made of whole quads, which load as vectors."""
    return not any(array.shape[1] % 4 for array in arrays)


def _bindable(parts: Sequence[mx.array], weight: Weight) -> list[mx.array]:
    """The parts, with the last ones joined if the shader cannot take them as they are."""
    separate = min(len(parts), _MAX_PARTS) - 1
    if isinstance(weight, PackedWeight):
        # A quad of codes must not straddle two words.
        separate = next((i for i in range(separate) if parts[i].shape[1] % 4), separate)
    rest = list(parts[separate:])
    return [*parts[:separate], rest[0] if len(rest) == 1 else mx.concatenate(rest, axis=1)]


def _weight_operands(weight: Weight) -> tuple[list[mx.array], list[int]]:
    if not isinstance(weight, PackedWeight):
        return [weight, absent(weight.dtype), absent(mx.uint32)], [0, 0, 0, 0]
    n_groups = weight.scales.shape[2 if weight.shape[1] == 1 else 1]
    arrays = [weight.scales, weight.biases.astype(weight.scales.dtype), weight.words]
    return arrays, [weight.bits, weight.group_size, n_groups, weight.transposed]


def _gather_gemm(
    variant: GemmVariant,
    parts: Sequence[mx.array],
    weight: Weight,
    kernel_map: KernelMap | None,
    epilogue: Epilogue,
) -> mx.array:
    dtype, stored, vectors, packed, whole, few, tile = variant
    out_channels, volume, in_channels = weight.shape
    spare = _MAX_PARTS - len(parts)
    ends = [*accumulate(part.shape[1] for part in parts), *[in_channels] * spare]
    weights, packing = _weight_operands(weight)
    tail, steps = epilogue_operands(epilogue, dtype, vectors)
    table, flipped = table_of(kernel_map)
    group = tile.rows // SLAB * SIMD_WIDTH
    template: dict[str, Any] = {
        "T": dtype,
        "W": stored,
        "V": vectors,
        "PACKED": packed,
        "WHOLE": whole,
        "FEW": few,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
    }

    def multiply(rows: range) -> mx.array:
        sorting = schedule_of(None if few else kernel_map, rows)
        shape = [rows.start, len(rows), out_channels, volume, kernel_map is not None, flipped]
        return _GEMM(
            inputs=[*parts, *[absent(dtype)] * spare, *weights, table, *sorting, *tail],
            sizes=[*shape, *steps, *ends, *packing],
            template=template,
            threads=(ceil_div(out_channels, tile.columns) * group, ceil_div(len(rows), tile.rows)),
            group=group,
            outputs=[((len(rows), out_channels), dtype)],
        )[0]

    n_out = parts[0].shape[0] if kernel_map is None else kernel_map.n_out
    work = out_channels * volume * in_channels
    return _joined([multiply(rows) for rows in launch_ranges(n_out, work)])


def _dense_product(feats: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    matrix = weight[:, 0].astype(feats.dtype).T
    return feats @ matrix if bias is None else mx.addmm(bias.astype(feats.dtype), feats, matrix)


def _trusted_gemm(variant: GemmVariant) -> Any:
    dtype, stored, vectors, packed, whole, few, tile = variant
    # These sizes cross the tile's edges, so the check takes both the whole and the partial loads.
    return trusted(
        "gather_gemm",
        (_GEMM, *schedule.SHADERS),
        partial(_gather_gemm, variant),
        dtype,
        n_rows=tile.rows + 3,
        widths=(3 + whole,) if few else (4, tile.depth + 3 + whole),
        c_out=tile.columns + 3,
        kinds=(tile.depth // 4 + 1, 2) if few else (3, None),
        packed=packed,
        stored=stored,
        vectors=vectors,
    )


def gather_gemm(
    parts: Sequence[mx.array], weight: Weight, kernel_map: KernelMap | None, epilogue: Epilogue
) -> mx.array:
    parts, dtype = _bindable(parts, weight), parts[0].dtype
    if isinstance(weight, PackedWeight):
        stored = weight.scales.dtype
    else:
        weight = weight.astype(dtype, stream=mx.cpu) if weight.dtype == mx.float64 else weight
        stored, is_plain = weight.dtype, epilogue._replace(bias=None).is_identity
        if is_plain and kernel_map is None and len(parts) == 1 and not has_runner():
            return _dense_product(parts[0], weight, epilogue.bias)
    variant = GemmVariant(
        dtype,
        stored,
        vector_dtype(epilogue, dtype),
        packed=isinstance(weight, PackedWeight),
        whole=_are_whole(parts),
        few=kernel_map is not None and len(parts) == 1 and weight.shape[2] <= _FEW_CHANNELS,
        tile=tile_for("gather_gemm", weight.shape[0], dtype),
    )
    return _trusted_gemm(variant)(parts, weight, kernel_map, epilogue)


def prepare(kernel_map: KernelMap) -> Any:
    # A schedule has no counterpart in the reference, so it is checked through a product.
    tile = tile_for("gather_gemm", 32, mx.float32)
    variant = GemmVariant(*[mx.float32] * 3, False, True, False, tile)  # type: ignore
    if _trusted_gemm(variant) == REFERENCE.gather_gemm:
        return REFERENCE.prepare(kernel_map)
    return table_of(kernel_map)[0], schedule_of(kernel_map, range(kernel_map.n_out))


def _weight_gradient(
    tile: Tile, whole: bool, feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None
) -> mx.array:
    in_channels, (n_out, out_channels) = feats.shape[1], cotangent.shape
    volume = 1 if kernel_map is None else kernel_map.volume
    table, flipped = table_of(kernel_map)
    n_tiles = volume * ceil_div(out_channels, tile.rows) * ceil_div(in_channels, tile.columns)

    def partials(rows: range) -> mx.array:
        n_splits = _count_splits(len(rows), n_tiles)
        shape = [rows.start, len(rows), out_channels, volume, kernel_map is not None, flipped]
        return _GRADIENT.by_simd_groups(
            n_splits * n_tiles,
            inputs=[feats, cotangent.astype(feats.dtype), table, *schedule_of(kernel_map, rows)],
            sizes=[*shape, in_channels, n_splits],
            template={"T": feats.dtype, "WHOLE": whole, "COLUMNS": tile.columns},
            outputs=[((n_splits, out_channels, volume, in_channels), mx.float32)],
        )[0]

    work = out_channels * volume * in_channels
    return _total([partials(rows) for rows in launch_ranges(n_out, work)])


def weight_gradient(feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None) -> mx.array:
    tile = tile_for("weight_gradient", feats.shape[1], feats.dtype)
    whole = _are_whole([feats, cotangent])
    run = trusted(
        "weight_gradient",
        (_GRADIENT, *schedule.SHADERS),
        partial(_weight_gradient, tile, whole),
        feats.dtype,
        n_rows=35,
        c_in=tile.columns + 3 + whole,
        c_out=tile.rows + 3 + whole,
    )
    return run(feats, cotangent, kernel_map)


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

    ranges = launch_ranges(kernel_map.n_out, _DEPTHWISE_COST * weight.size)
    return _joined([multiply(rows) for rows in ranges])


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

    ranges = launch_ranges(kernel_map.n_out, _DEPTHWISE_COST * volume * channels)
    return _total([partials(rows) for rows in ranges])


def depthwise_weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
) -> mx.array:
    kernel, shaders = "depthwise_weight_gradient", (_DEPTHWISE_GRADIENT,)
    run = trusted(kernel, shaders, _depthwise_weight_gradient, feats.dtype)
    return run(feats, cotangent, kernel_map)
