"""Count the work of the Metal shaders in the emulator, where there is no clock to trust.

python -m benchmarks.metal_counts [--scans DIR] [--tiles]
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx import nn

from benchmarks.scans import SCANS, add_scans_option
from metal.emulator import emulated
from mlx_lattice import SparseTensor, backend
from mlx_lattice.backend import KernelMap, RowIndex, mlx_internals
from mlx_lattice.backend.cases import cube_map
from mlx_lattice.backend.metal import selfcheck, tiles
from mlx_lattice.backend.metal.schedule import SLAB, schedule_of
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, ceil_div
from mlx_lattice.cli.workloads import Shell
from mlx_lattice.models import MinkUNet18

MAX_ISSUED_OVER_USEFUL = {"shell": 1.15, "indoor": 1.25, "outdoor": 1.5}
MAX_READ_BACKS = 5
WIDTHS = (32, 96, 256)
_MULTIPLY_ADDS_PER_MMA = 8**3


class Work(NamedTuple):
    """What one convolution asks of the GPU. Bytes are those requested, before any cache."""

    mmas: int
    bytes_loaded: int
    useful_multiply_adds: int

    @property
    def issued_over_useful(self) -> float:
        return self.mmas * _MULTIPLY_ADDS_PER_MMA / self.useful_multiply_adds

    @property
    def bytes_per_flop(self) -> float:
        return self.bytes_loaded / (2 * self.useful_multiply_adds)


def predicted_work(kernel_map: KernelMap, c_in: int, c_out: int, dtype: mx.Dtype) -> Work:
    """The work of `gather_gemm` on one part of over four channels, from its schedule alone."""
    tile = tiles.tile_for("gather_gemm", c_out, dtype)
    slabs_per_tile, column_tiles = tile.rows // SLAB, ceil_div(c_out, tile.columns)
    masks = np.asarray(schedule_of(kernel_map, range(kernel_map.n_out)).masks)
    tile_masks = np.bitwise_or.reduceat(masks, np.arange(0, len(masks), slabs_per_tile))
    slab_taps, tile_taps = (int(np.unpackbits(m.view(np.uint8)).sum()) for m in (masks, tile_masks))

    # A slab multiplies 16 input channels at a time, for each tap that it has.
    per_slab_tap = SLAB * 16 * ceil_div(c_in, 16) * tile.columns // _MULTIPLY_ADDS_PER_MMA
    # Every thread of a tile loads for each tap that any of its slabs has: two links, and in each
    # step its share of the features and whole 4 x 4 blocks of weights.
    threads = slabs_per_tile * SIMD_WIDTH
    weights = 16 * threads * ceil_div(tile.depth * tile.columns // 16, threads)
    per_step = (tile.rows * tile.depth + weights) * dtype.size
    per_tile_tap = 8 * threads + ceil_div(c_in, tile.depth) * per_step
    links = int((np.asarray(backend.neighbor_table(kernel_map)) >= 0).sum())
    return Work(
        column_tiles * slab_taps * per_slab_tap,
        column_tiles * tile_taps * per_tile_tap,
        links * c_in * c_out,
    )


@contextlib.contextmanager
def read_backs() -> Iterator[list[str]]:
    """Collects each time that the library brings values to the host, and so waits for the GPU."""
    seen: list[str] = []

    def counting(name: str, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            seen.append(name)
            return function(*arguments)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            stack.enter_context(
                mock.patch.object(mx.array, name, counting(name, getattr(mx.array, name)))
            )
        numpy = mock.Mock(asarray=counting("read_back", np.asarray))
        stack.enter_context(mock.patch.object(mlx_internals, "np", numpy))
        yield seen


def count_pass(network: Any, coords: mx.array, train: bool) -> tuple[Counter[str], int]:
    """The launches by shader and the read-backs of one pass, building its relations included."""
    feats = mx.ones((len(coords), 4))
    network.train(train)

    def loss() -> mx.array:
        return network(SparseTensor(coords, feats)).feats.sum()

    with emulated(checked=False) as counts, read_backs() as seen:
        mx.eval(nn.value_and_grad(network, loss)() if train else loss())
    return counts.by_kernel, len(seen)


def report_convolutions(clouds: dict[str, mx.array], all_tiles: bool) -> list[str]:
    print("3³ convolution in float16; bytes per useful FLOP at each width")
    print(f"{'cloud':8} {'rows':>7} {'links/row':>9} {'issued/useful':>13} {'target':>6}", end="")
    print(*(f"{f'C={width}':>7}" for width in WIDTHS))
    misses = []
    for name, coords in clouds.items():
        index = RowIndex(coords)
        kernel_map, target = cube_map(index, index), MAX_ISSUED_OVER_USEFUL[name]
        work = [predicted_work(kernel_map, width, width, mx.float16) for width in WIDTHS]
        ratio = max(each.issued_over_useful for each in work)
        per_row = work[0].useful_multiply_adds / WIDTHS[0] ** 2 / len(coords)
        print(f"{name:8} {len(coords):7,} {per_row:9.2f} {ratio:13.3f} {target:6.2f}", end="")
        print(*(f"{each.bytes_per_flop:7.3f}" for each in work))
        if ratio > target:
            misses.append(f"{name}: issued over useful work is {ratio:.3f}, over {target}")
        for width in WIDTHS if all_tiles else ():
            case = f"gather_gemm/{width}/float16"
            for tile in tiles.CASES[case].candidates:
                with tiles.override({case: tile}):
                    each = predicted_work(kernel_map, width, width, mx.float16)
                print(f"    C={width:<4} {tile}: {each.bytes_per_flop:.3f} bytes per FLOP")
    return misses


def report_network() -> list[str]:
    # These counts depend on the rows only where a launch is split, so a small cloud serves.
    network, coords = MinkUNet18(4, 20), Shell(4).coords * 3
    misses = []
    for name, train in (("forward", False), ("forward and backward", True)):
        launches, waits = count_pass(network, coords, train)
        print(f"\nMinkUNet18 {name}: {launches.total()} shader launches, {waits} read-backs")
        print("   ", ", ".join(f"{kernel} {count}" for kernel, count in launches.most_common()))
        if waits > MAX_READ_BACKS:
            misses.append(f"MinkUNet18 {name}: {waits} read-backs, over {MAX_READ_BACKS}")
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_scans_option(parser)
    parser.add_argument("--tiles", action="store_true", help="also count each candidate tile")
    options = parser.parse_args()

    clouds = {"shell": Shell(128).coords}
    clouds |= {name: mx.array(scan.voxels(options.scans)) for name, scan in SCANS.items()}
    with selfcheck.disabled(), emulated(checked=False):
        misses = report_convolutions(clouds, options.tiles) + report_network()
    for miss in misses:
        print(f"MISSED {miss}")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
