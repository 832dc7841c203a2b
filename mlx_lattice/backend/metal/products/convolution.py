"""Convolution, by the shaders of ``gemm.metal``."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.channels import epilogue_operands, vector_dtype
from mlx_lattice.backend.metal.coordinates import is_flipped
from mlx_lattice.backend.metal.launch import has_runner, submit_when_worthwhile
from mlx_lattice.backend.metal.matrix_unit import MatrixUnit, matrix_unit, on_each_unit
from mlx_lattice.backend.metal.products import weights
from mlx_lattice.backend.metal.products.weight_gradient import prepare_gradient
from mlx_lattice.backend.metal.schedule import SLAB, joined, launch_ranges, table_of
from mlx_lattice.backend.metal.selfcheck import Check, Kernel
from mlx_lattice.backend.metal.shader import (
    NARROW_BYTES,
    SIMD_WIDTH,
    Shader,
    absent,
    ceil_div,
    launch_settings,
)
from mlx_lattice.backend.metal.tiles import Tile, tile_for
from mlx_lattice.backend.mlx_internals import can_see_graph, in_transform, is_differentiated
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.structures import Epilogue, KernelMap, PackedWeight, Weight

_PACKED = on_each_unit("gemm", "packed_gemm")
_SLABS = on_each_unit("gemm", "slab_gemm")
_FEW = on_each_unit("gemm", "few_channel_gemm")

_MAX_PARTS = 4
FEW_CHANNELS = 4
# A narrow layer is bound by its reads, which take as long as this many output channels would.
_LEAST_COST = 64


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

    @property
    def shader(self) -> Shader:
        return (_FEW if self.few else _PACKED if self.tile.packed else _SLABS)[self.unit]


class _Layer:
    """The launches of one variant for one shape of weight, with all worked out but the rows."""

    def __init__(
        self, variant: Variant, shape: tuple[int, ...], flipped: bool, *widths: int
    ) -> None:
        self.dtype, _, vectors, _, few, unit, self.tile = variant
        (self.out_channels, volume, in_channels), tile = shape, self.tile
        self.spare_parts = [absent(self.dtype)] * (_MAX_PARTS - len(widths))
        widths += (0,) * len(self.spare_parts)
        pitch = FEW_CHANNELS if few else sum(width + -width % weights.BLOCK for width in widths)
        self.arrange = weights.arrangement(
            shape, self.dtype, widths, pitch, tile.columns, flipped, unit == "tensor_ops"
        )
        n_tiles = ceil_div(self.out_channels, tile.columns)
        self.work_per_row = max(n_tiles * tile.columns, _LEAST_COST) * volume * pitch
        self.across = n_tiles * SIMD_WIDTH
        self.shader = variant.shader
        self.template: dict[str, Any] = {"T": self.dtype, "V": vectors, "COLUMNS": tile.columns}
        if few:
            self.sizes: tuple[int, ...] = (self.out_channels, volume, in_channels)
        else:
            self.sizes = (self.out_channels, volume, pitch, *widths)
            self.template |= {"ROWS": tile.rows, "DEPTH": tile.depth}
            self.template |= {"SIMDS": tile.simds} if tile.packed else {}


_layer = functools.lru_cache(maxsize=1024)(_Layer)


def _convolve(
    variant: Variant,
    parts: Sequence[mx.array],
    weight: Weight,
    kernel_map: KernelMap | None,
    epilogue: Epilogue,
) -> mx.array:
    flipped = kernel_map is not None and is_flipped(kernel_map)
    layer = _layer(variant, weight.shape, flipped, *[part.shape[1] for part in parts])
    arranged, tile = layer.arrange(weight), layer.tile
    tail, steps = epilogue_operands(epilogue, layer.dtype, variant.vectors)
    n_out = parts[0].shape[0] if kernel_map is None else kernel_map.n_out
    pieces = []
    for rows in launch_ranges(n_out, layer.work_per_row):
        operands = [*parts, *layer.spare_parts, arranged]
        sizes, height, group = (rows.start, len(rows), *steps, *layer.sizes), tile.rows, None
        if variant.few:
            operands, height = [parts[0], arranged, table_of(kernel_map)[0]], SLAB
        elif tile.packed and kernel_map is not None:
            operands += schedule.packs_of(kernel_map, rows, height)
            group = tile.simds * SIMD_WIDTH
        else:
            operands += (*schedule.slabs_of(kernel_map, rows), table_of(kernel_map)[0])
            sizes += (kernel_map is not None,)
        threads, shape = (
            (layer.across, ceil_div(len(rows), height)),
            (len(rows), layer.out_channels),
        )
        settings = launch_settings(sizes, threads, [(shape, layer.dtype)], layer.template, group)
        pieces += layer.shader.run(operands + tail, settings)
    return joined(pieces)


@functools.cache
def _check_of(*fields: Any) -> Check:
    variant = dtype, stored, vectors, quantized, few, unit, tile = Variant(*fields)
    # These sizes cross the tile's edges, so the check takes both the whole and the partial loads.
    # Eight taps of falling density fill each number of a pack's groups.
    return Check(
        "gather_gemm",
        (variant.shader, *weights.SHADERS, *schedule.SHADERS),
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


def _trusted(
    parts: Sequence[mx.array], weight: Weight, kernel_map: KernelMap | None, epilogue: Epilogue
) -> Kernel:
    dtype, (out_channels, _, in_channels) = parts[0].dtype, weight.shape
    stored = weight.scales.dtype if isinstance(weight, PackedWeight) else weight.dtype
    quantized, unit, few, may_pack = (
        isinstance(weight, PackedWeight),
        matrix_unit(dtype),
        False,
        False,
    )
    if kernel_map is not None:
        few = in_channels <= FEW_CHANNELS and len(parts) == 1
        may_pack = not few and _may_pack(kernel_map, in_channels * dtype.size)
    tile = tile_for("gather_gemm", out_channels, dtype, unit, may_pack)
    check = _check_of(dtype, stored, vector_dtype(epilogue, dtype), quantized, few, unit, tile)
    run = check.trusted()
    if run is not check.run and unit == "tensor_ops":
        return _trusted(parts, weight, kernel_map, epilogue)
    return run


def _may_pack(kernel_map: KernelMap, row_bytes: int) -> bool:
    return (
        kernel_map.n_in <= schedule.MAX_PACKED_ROWS and kernel_map.n_in * row_bytes < NARROW_BYTES
    )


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
            if len(parts) == 1 and not has_runner() and epilogue._replace(bias=None).is_identity:
                return _dense_product(parts[0], weight, epilogue.bias)
        elif is_traced and can_see_graph() and is_differentiated(weight):
            # What the backward pass is the first to need, the host has to wait for.
            prepare_gradient(parts[0], kernel_map)
    if is_traced and kernel_map and kernel_map.transposed and weight.shape[0] <= FEW_CHANNELS:
        # This is the gradient of a network's input, which is seldom read, and no other product
        # needs the first layer's rows sorted.
        kernel_map = kernel_map.on_demand()
    result = _trusted(parts, weight, kernel_map, epilogue)(parts, weight, kernel_map, epilogue)
    if not is_traced:
        submit_when_worthwhile(result, result.shape[0] * math.prod(weight.shape))
    return result


def prepare(kernel_map: KernelMap) -> Any:
    # A schedule has no counterpart in the reference, so it is checked through a product.
    wide = mx.float32
    tile = tile_for("gather_gemm", 32, wide, "simdgroup", _may_pack(kernel_map, 32 * wide.size))
    check = _check_of(wide, wide, wide, False, False, "simdgroup", tile)
    if check.trusted() is not check.run:
        return REFERENCE.prepare(kernel_map)
    table, rows = table_of(kernel_map)[0], range(kernel_map.n_out)
    if tile.packed:
        return table, schedule.packs_of(kernel_map, rows, tile.rows)
    return table, schedule.slabs_of(kernel_map, rows)
