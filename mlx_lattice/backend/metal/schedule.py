"""The order in which products visit output rows, and how many rows go into one launch."""

import functools
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.coordinates import is_flipped, neighbor_table
from mlx_lattice.backend.metal.shader import Shader, absent, ceil_div, host_ints
from mlx_lattice.backend.structures import KernelMap, SearchedLinks

SLAB = 16
"""The rows that a SIMD group multiplies, or skips, together; `kSlab` in the shaders."""

MAX_WORK_PER_LAUNCH = 1 << 39
"""Multiply-adds with every tap present: 0.4 s at an M1's peak rate. macOS ends long commands."""

_MASK_BITS = 32

SHADERS = _RANK, _MASK = Shader("schedule", "rank_masks"), Shader("schedule", "mask_slabs")


class Schedule(NamedTuple):
    """A range of output rows, sorted by the taps that they have.

    Attributes:
        order: ``(rows,)`` uint32, counted from the start of the range.
        masks: ``(slabs, words)`` uint32, with a bit for each tap that some row of a slab has.
    """

    order: mx.array
    masks: mx.array


def launch_ranges(n_rows: int, work_per_row: int) -> list[range]:
    """Cut the rows into launches. The length is a power of two, so that layers share schedules."""
    length = 1 << max(MAX_WORK_PER_LAUNCH // work_per_row, SLAB).bit_length() - 1
    return [range(start, min(start + length, n_rows)) for start in range(0, n_rows, length)]


def table_of(kernel_map: KernelMap | None) -> tuple[mx.array, bool]:
    """The neighbour table to read, and whether its taps run backwards."""
    if kernel_map is None:
        return absent(mx.int32), False
    flipped = is_flipped(kernel_map)
    return (kernel_map.T if flipped else kernel_map).cached(neighbor_table), flipped


def schedule_of(kernel_map: KernelMap | None, rows: range) -> Schedule:
    """The schedule that goes with `table_of`. Cached."""
    if kernel_map is None:
        return Schedule(absent(mx.uint32), absent(mx.uint32))
    return (kernel_map.T if is_flipped(kernel_map) else kernel_map).cached(_sort_rows, rows)


def _mask_bits(kernel_map: KernelMap) -> mx.array:
    """Each tap's bit in the 32-bit mask by which rows are sorted."""
    links = kernel_map.links
    offsets = links.offsets.astype(np.int64).tobytes() if isinstance(links, SearchedLinks) else None
    return _bits_of_taps(kernel_map.volume, offsets)


@functools.lru_cache(maxsize=64)
def _bits_of_taps(volume: int, offset_bytes: bytes | None) -> mx.array:
    ranks = np.arange(volume)
    if offset_bytes is not None:
        # Far taps are the rarest, and sorting by them first wastes the least work.
        offsets = np.frombuffer(offset_bytes, np.int64).reshape(volume, -1)
        reach = 2 * offsets - offsets.min(axis=0) - offsets.max(axis=0)
        # In a large kernel, the taps in one direction tend to come together.
        reach = np.sign(reach) if len(reach) > _MASK_BITS else reach
        by_distance = np.column_stack([np.abs(reach).sum(axis=1), reach])
        ranks = np.unique(by_distance, axis=0, return_inverse=True)[1].ravel()
    n_ranks = ranks.max() + 1
    return host_ints(ranks * min(n_ranks, _MASK_BITS) // n_ranks)


def _sort_rows(kernel_map: KernelMap, rows: range) -> Schedule:
    table, volume = kernel_map.cached(neighbor_table), kernel_map.volume
    (ranks,) = _RANK(
        inputs=[table, _mask_bits(kernel_map)],
        sizes=[rows.start, volume],
        threads=(len(rows),),
        outputs=[((len(rows),), mx.uint32)],
    )
    order = mx.argsort(ranks)
    n_slabs, n_words = ceil_div(len(rows), SLAB), ceil_div(volume, _MASK_BITS)
    (masks,) = _MASK.by_simd_groups(
        n_slabs * n_words,
        inputs=[table, order],
        sizes=[rows.start, len(rows), volume, n_words],
        outputs=[((n_slabs, n_words), mx.uint32)],
    )
    return Schedule(order, masks)
