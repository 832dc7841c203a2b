"""Convolution, by the shaders of ``gemm.metal``."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.channels import epilogue_operands, vector_dtype
from mlx_lattice.backend.metal.launch import has_runner, submit_when_worthwhile
from mlx_lattice.backend.metal.matrix_unit import MatrixUnit, matrix_unit, on_each_unit
from mlx_lattice.backend.metal.products import weights
from mlx_lattice.backend.metal.products.weight_gradient import prepare_gradient
from mlx_lattice.backend.metal.schedule import SLAB, joined, launch_ranges, table_of
from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import NARROW_BYTES, SIMD_WIDTH, absent, ceil_div
from mlx_lattice.backend.metal.tiles import Tile, tile_for
from mlx_lattice.backend.mlx_internals import can_see_graph, in_transform, is_differentiated
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.structures import Epilogue, KernelMap, PackedWeight, Weight

_PACKED = on_each_unit("gemm", "packed_gemm")
_SLABS = on_each_unit("gemm", "slab_gemm")
_FEW = on_each_unit("gemm", "few_channel_gemm")

_MAX_PARTS = 4
FEW_CHANNELS = 4


class Variant(NamedTuple):
    """All that selects a convolution's shaders and their templates.

    Attributes:
        dtype: Of the features.
        stored: The dtype of the weight, or of its scales.
        vectors: The dtype of the epilogue's vectors.
        quantized: Whether the weight is packed.
        few: Whether it takes the shader for at most 4 input channels.
        unit: What multiplies.
        tile: Its sizes.
    """

    dtype: mx.Dtype
    stored: mx.Dtype
    vectors: mx.Dtype
    quantized: bool
    few: bool
    unit: MatrixUnit
    tile: Tile


def _convolve(
    variant: Variant,
    parts: Sequence[mx.array],
    weight: Weight,
    kernel_map: KernelMap | None,
    epilogue: Epilogue,
) -> mx.array:
    dtype, _, vectors, _, few, unit, tile = variant
    out_channels, volume, in_channels = weight.shape
    spare = _MAX_PARTS - len(parts)
    widths = (*[part.shape[1] for part in parts], *[0] * spare)
    pitch = FEW_CHANNELS if few else sum([width + -width % weights.BLOCK for width in widths])
    table, flipped = table_of(kernel_map)
    arranged = weights.arranged(
        weight, dtype, widths, pitch, tile.columns, flipped, unit == "tensor_ops"
    )
    tail, steps = epilogue_operands(epilogue, dtype, vectors)
    operands = [*parts, *[absent(dtype)] * spare, arranged]
    across = ceil_div(out_channels, tile.columns) * SIMD_WIDTH
    template: dict[str, Any] = {"T": dtype, "V": vectors, "COLUMNS": tile.columns}

    def multiply(rows: range) -> mx.array:
        outputs = [((len(rows), out_channels), dtype)]
        if few:
            return _FEW[unit](
                inputs=[parts[0], arranged, table, *tail],
                sizes=(rows.start, len(rows), out_channels, volume, in_channels, *steps),
                template=template,
                threads=(across, ceil_div(len(rows), SLAB)),
                outputs=outputs,
            )[0]
        sized = {**template, "ROWS": tile.rows, "DEPTH": tile.depth}
        threads = (across, ceil_div(len(rows), tile.rows))
        shape = (out_channels, volume, pitch, *steps, *widths)
        if tile.packed and kernel_map is not None:
            return _PACKED[unit](
                inputs=[*operands, *schedule.packs_of(kernel_map, rows, tile.rows), *tail],
                sizes=(rows.start, *shape),
                template={**sized, "SIMDS": tile.simds},
                threads=threads,
                group=tile.simds * SIMD_WIDTH,
                outputs=outputs,
            )[0]
        return _SLABS[unit](
            inputs=[*operands, *schedule.slabs_of(kernel_map, rows), table, *tail],
            sizes=(rows.start, len(rows), *shape, kernel_map is not None),
            template=sized,
            threads=threads,
            outputs=outputs,
        )[0]

    n_out = parts[0].shape[0] if kernel_map is None else kernel_map.n_out
    return joined(list(map(multiply, launch_ranges(n_out, out_channels * volume * in_channels))))


def _trusted(variant: Variant) -> Any:
    dtype, stored, vectors, quantized, few, unit, tile = variant
    main = _FEW if few else _PACKED if tile.packed else _SLABS
    # These sizes cross the tile's edges, so the check takes both the whole and the partial loads.
    # Eight taps of falling density fill each number of a pack's groups.
    return trusted(
        "gather_gemm",
        (main[unit], *weights.SHADERS, *schedule.SHADERS),
        functools.partial(_convolve, variant),
        dtype,
        variant=(unit, tile),
        n_rows=2 * tile.rows + 3,
        widths=(3,) if few else (4, tile.depth + 19),
        c_out=tile.columns * tile.simds + 3,
        kinds=(5, 2) if few else (8, 2) if tile.packed else (3, None),
        packed=quantized,
        stored=stored,
        vectors=vectors,
    )


def variant_for(
    parts: Sequence[mx.array], weight: Weight, kernel_map: KernelMap | None, epilogue: Epilogue
) -> Variant:
    """The shaders that a convolution takes."""
    dtype, (out_channels, _, in_channels) = parts[0].dtype, weight.shape
    quantized, unit = isinstance(weight, PackedWeight), matrix_unit(dtype)
    stored = weight.scales.dtype if isinstance(weight, PackedWeight) else weight.dtype
    few = kernel_map is not None and len(parts) == 1 and in_channels <= FEW_CHANNELS
    n_in = parts[0].shape[0]
    is_narrow = n_in <= schedule.MAX_PACKED_ROWS and n_in * in_channels * dtype.size < NARROW_BYTES
    may_pack = kernel_map is not None and not few and is_narrow
    tile = tile_for("gather_gemm", out_channels, dtype, unit, may_pack)
    return Variant(dtype, stored, vector_dtype(epilogue, dtype), quantized, few, unit, tile)


def _dense_product(feats: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    matrix = weight[:, 0].astype(feats.dtype).T
    return feats @ matrix if bias is None else mx.addmm(bias.astype(feats.dtype), feats, matrix)


def gather_gemm(
    parts: Sequence[mx.array], weight: Weight, kernel_map: KernelMap | None, epilogue: Epilogue
) -> mx.array:
    if len(parts) > _MAX_PARTS:
        parts = [*parts[: _MAX_PARTS - 1], mx.concatenate(list(parts[_MAX_PARTS - 1 :]), axis=1)]
    is_traced = in_transform()
    if not isinstance(weight, PackedWeight):
        if weight.dtype == mx.float64:
            weight = weight.astype(parts[0].dtype, stream=mx.cpu)
        if kernel_map is None:
            if len(parts) == 1 and epilogue._replace(bias=None).is_identity and not has_runner():
                return _dense_product(parts[0], weight, epilogue.bias)
        elif is_traced and can_see_graph() and is_differentiated(weight):
            # What the backward pass is the first to need, the host has to wait for.
            prepare_gradient(parts[0], kernel_map)
    if is_traced and kernel_map and kernel_map.transposed and weight.shape[0] <= FEW_CHANNELS:
        # This is the gradient of a network's input, which is seldom read, and no other product
        # needs the first layer's rows sorted.
        kernel_map = kernel_map.on_demand()
    variant = variant_for(parts, weight, kernel_map, epilogue)
    run = _trusted(variant)
    if variant.unit != matrix_unit(variant.dtype):
        run = _trusted(variant_for(parts, weight, kernel_map, epilogue))
    result = run(parts, weight, kernel_map, epilogue)
    if not is_traced:
        submit_when_worthwhile(result, result.size * weight.shape[1] * weight.shape[2])
    return result


def prepare(kernel_map: KernelMap) -> Any:
    # A schedule has no counterpart in the reference, so it is checked through a product.
    wide, may_pack = mx.float32, kernel_map.n_in <= schedule.MAX_PACKED_ROWS
    tile = tile_for("gather_gemm", 32, wide, "simdgroup", may_pack)
    if (
        _trusted(Variant(wide, wide, wide, False, False, "simdgroup", tile))
        == REFERENCE.gather_gemm
    ):
        return REFERENCE.prepare(kernel_map)
    table, rows = table_of(kernel_map)[0], range(kernel_map.n_out)
    if tile.packed:
        return table, schedule.packs_of(kernel_map, rows, tile.rows)
    return table, schedule.slabs_of(kernel_map, rows)
