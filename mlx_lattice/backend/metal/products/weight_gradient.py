"""The weight gradient of a convolution, by the shaders of ``weight_gradient.metal``."""

import functools

import mlx.core as mx

from mlx_lattice.backend.metal import schedule
from mlx_lattice.backend.metal.matrix_unit import MatrixUnit, matrix_unit, on_each_unit
from mlx_lattice.backend.metal.schedule import launch_ranges
from mlx_lattice.backend.metal.selfcheck import Check, Kernel
from mlx_lattice.backend.metal.shader import NARROW_BYTES, SIMD_WIDTH, Shader, ceil_div
from mlx_lattice.backend.metal.tiles import Tile, tile_for
from mlx_lattice.backend.reference import ROUTE as REFERENCE
from mlx_lattice.backend.structures import KernelMap

_GRADIENT = on_each_unit("weight_gradient", "weight_gradient")
_SUM = Shader("weight_gradient", "sum_splits")

# This many threadgroups keep a large GPU busy, if their work is about equal.
_BUSY_GROUPS = 512
# With this many, whole taps will do, though the middle tap has several times the links of another.
_PLENTY_OF_GROUPS = 768
_MIN_ROWS_PER_SPLIT = 256


def count_extra_items(n_rows: int, volume: int, n_tiles: int) -> int:
    """How many more items there are than taps. With none, there are no partial sums."""
    if volume * n_tiles >= _PLENTY_OF_GROUPS:
        return 0
    return min(max(_BUSY_GROUPS // n_tiles - volume, volume // 2), n_rows // _MIN_ROWS_PER_SPLIT)


def _weight_gradient(
    unit: MatrixUnit,
    tile: Tile,
    is_large: bool,
    feats: mx.array,
    cotangent: mx.array,
    kernel_map: KernelMap | None,
) -> mx.array:
    in_channels, (n_out, out_channels) = feats.shape[1], cotangent.shape
    volume = 1 if kernel_map is None else kernel_map.volume
    lists = schedule.lists_of(kernel_map) if kernel_map else schedule.identity_lists(n_out)
    n_listed, capacity = lists.targets.shape
    n_tiles = ceil_div(out_channels, tile.rows) * ceil_div(in_channels, tile.columns)
    cotangent = cotangent.astype(feats.dtype)

    def over(links: range) -> mx.array:
        n_extra = count_extra_items(len(links), volume, n_tiles)
        sizes = (links.start, links.stop, capacity, n_extra, volume, n_listed)
        shape = (kernel_map is not None, out_channels, in_channels)
        (partials,) = _GRADIENT[unit](
            inputs=[feats, cotangent, *lists],
            sizes=sizes + shape,
            template={
                "T": feats.dtype,
                "LARGE": is_large,
                "COLUMNS": tile.columns,
                "SIMDS": tile.simds,
            },
            threads=(n_tiles * tile.simds * SIMD_WIDTH, volume + n_extra),
            group=tile.simds * SIMD_WIDTH,
            outputs=[((out_channels, volume + n_extra, in_channels), mx.float32)],
        )
        if not n_extra:
            return partials
        quads = out_channels * ceil_div(in_channels, 4)
        return _SUM(
            inputs=[partials, lists.counts],
            sizes=sizes + shape,
            threads=(quads + -quads % SIMD_WIDTH, volume),
            outputs=[((out_channels, volume, in_channels), mx.float32)],
        )[0]

    most_links = n_out if kernel_map is None else capacity
    # A tile's reads, of two rows and their numbers, count for more than its multiply-adds.
    work_per_link = n_tiles * schedule.ACCESS_COST * (tile.rows + tile.columns + SIMD_WIDTH)
    sums = list(map(over, launch_ranges(most_links, volume * work_per_link)))
    return sum(sums[1:], sums[0])


@functools.cache
def _check_of(dtype: mx.Dtype, unit: MatrixUnit, tile: Tile, is_large: bool) -> Check:
    # These sizes take whole and partial steps and tiles, and split a tap.
    return Check(
        "weight_gradient",
        (_GRADIENT[unit], _SUM, *schedule.SHADERS),
        functools.partial(_weight_gradient, unit, tile, is_large),
        dtype,
        variant=(unit, tile, is_large),
        n_rows=_MIN_ROWS_PER_SPLIT + 3,
        c_in=tile.columns + 4,
        c_out=20,
    )


def _trusted(dtype: mx.Dtype, in_channels: int, is_large: bool) -> Kernel:
    unit = matrix_unit(dtype)
    check = _check_of(dtype, unit, tile_for("weight_gradient", in_channels, dtype, unit), is_large)
    run = check.trusted()
    is_final = run is check.run or unit == "simdgroup"
    return run if is_final else _trusted(dtype, in_channels, is_large)


def weight_gradient(feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None) -> mx.array:
    is_large = max(feats.nbytes, cotangent.size * feats.itemsize) >= NARROW_BYTES
    return _trusted(feats.dtype, feats.shape[1], is_large)(feats, cotangent, kernel_map)


def prepare_gradient(feats: mx.array, kernel_map: KernelMap) -> None:
    """Start building the lists that `weight_gradient` will read."""
    if (
        not schedule.has_lists(kernel_map)
        and _trusted(feats.dtype, feats.shape[1], False) != REFERENCE.weight_gradient
    ):
        schedule.lists_of(kernel_map)
