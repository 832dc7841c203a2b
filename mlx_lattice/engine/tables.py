"""Deriving edge lists and masks from the neighbour table of a kernel map."""

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import KernelMap
from mlx_lattice.backend.mlx_internals import snapshot
from mlx_lattice.backend.primitives import edges
from mlx_lattice.engine.checks import check_fits

_WORD_BITS = 32
_TILE_ROWS = 16
_TILES_PER_BLOCK = 4


def check_table_fits(rows: int, volume: int) -> None:
    what = f"A relation of {rows:,} rows × {volume:,} taps"
    check_fits(what, rows * volume, 4, "use a smaller kernel or fewer rows")


def table_of(kernel_map: KernelMap) -> mx.array:
    """The map's own table, as an object that a caller may write to."""
    check_table_fits(kernel_map.n_out, kernel_map.volume)
    return snapshot(backend.neighbor_table(kernel_map))


def edges_of(table: mx.array, offsets: mx.array, *, by_input: bool) -> tuple[mx.array, ...]:
    """Input rows, output rows and taps: by output row, and then by tap or by input row."""
    total = backend.read_back(offsets)
    taps = mx.argsort(table, axis=1).astype(mx.int32) if by_input and table.size else None
    if taps is not None:
        table = mx.take_along_axis(table, taps, axis=1)
    capacity = table.size if total is None else int(total[-1])
    out_rows, columns, in_rows = edges.list_entries(table, offsets, capacity)
    return in_rows, out_rows, columns if taps is None else taps[out_rows, columns]


def _words(present: mx.array) -> mx.array:
    """``(N, K)`` flags as ``(N, ceil(K / 32))`` words."""
    bits = mx.array((1 << np.arange(present.shape[1]) % _WORD_BITS).astype(np.uint32)).view(
        mx.int32
    )
    runs = [slice(start, start + _WORD_BITS) for start in range(0, bits.size, _WORD_BITS)]
    return mx.stack([(present[:, run] * bits[run]).sum(axis=1) for run in runs], axis=1)


def masked_view(table: mx.array) -> tuple[mx.array, mx.array]:
    """The table, and a mask of the taps that each of its rows has."""
    view = (table, _words(table >= 0))
    backend.settle(view)
    return view


def sorted_view(table: mx.array, masks: mx.array) -> tuple[mx.array, ...]:
    """The table sorted by its masks, its transpose, that order, and the mask of each tile."""
    rows, volume = table.shape
    if volume > _WORD_BITS:
        raise ValueError(
            f"A sorted view takes at most {_WORD_BITS} taps, and this kernel has {volume}; use "
            f"require_implicit_gemm."
        )
    order = mx.argsort(masks[:, 0].astype(mx.uint32)).astype(mx.int32)
    table = mx.take(table, order, axis=0) if rows else table
    present = mx.pad(table >= 0, [(0, -rows % (_TILE_ROWS * _TILES_PER_BLOCK)), (0, 0)])
    tiles = present.reshape(present.shape[0] // _TILE_ROWS, _TILE_ROWS, volume).any(axis=1)
    arrays = (table, mx.contiguous(table.T), order, _words(tiles)[:, 0])
    backend.settle(arrays)
    return arrays
