"""The order in which products visit rows and links, and how many go into one launch."""

import functools
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.coordinates import is_flipped, neighbor_table
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, Shader, absent, ceil_div, host_ints
from mlx_lattice.backend.mlx_internals import LONGEST_SINGLE_SORT
from mlx_lattice.backend.structures import KernelMap, SearchedLinks

SLAB = 16
"""The rows that ``slab_gemm`` multiplies, or skips, together; `kSlab` in the shaders."""

SLOT_BITS = 7
MAX_PACKED_ROWS = 1 << 32 - SLOT_BITS
"""A packed link is one word, with its source row above its slot; see `kSlotBits` in the shaders."""

LINKS_PER_STEP = 16
"""The links that the weight gradient multiplies together."""

MAX_WORK_PER_LAUNCH = 1 << 39
"""Multiply-adds with every tap present: 0.4 s at an M1's peak rate. macOS ends long commands."""

ACCESS_COST = 32
"""One thread's read or write takes about as long as this many multiply-adds in a matrix."""

MAX_ACCESSES_PER_THREAD = 1 << 21
"""A thread that runs alone waits for its memory, and would take about as long over this many."""

_MASK_BITS = 32
# So few taps make so few masks that a window of rows sorts almost as well as all of them.
_MOST_TAPS_FOR_WINDOWS = 8
_ROWS_PER_RUN = 64

SHADERS = _RANK, _MASK, _PACK, _COUNT, _LIST = [
    Shader("schedule", name)
    for name in ("rank_masks", "mask_slabs", "pack_links", "count_links", "list_links")
]


class Slabs(NamedTuple):
    """A range of output rows, sorted by the taps that they have, in an even number of slabs.

    Attributes:
        order: ``(slabs * SLAB,)`` rows, counted from the start of the range, and then −1.
        masks: ``(slabs, words)`` uint32, with a bit for each tap that some row of a slab has.
    """

    order: mx.array
    masks: mx.array


class Packs(NamedTuple):
    """The same rows in packs, with the links of each pack and tap pushed together.

    Attributes:
        order: ``(packs * slots,)``, as in `Slabs`.
        jobs: ``(packs, K + 2)``: each tap that has links, above their number; and then zeros.
        links: ``(packs, K, slots)`` uint32: each link's source row, above its slot.
    """

    order: mx.array
    jobs: mx.array
    links: mx.array


class Lists(NamedTuple):
    """All the links of each tap. A mirrored map lists its taps only as far as the middle one.

    Attributes:
        targets: ``(taps, capacity)`` output rows, and then zeros.
        sources: The input rows, likewise.
        counts: ``(taps,)``.
    """

    targets: mx.array
    sources: mx.array
    counts: mx.array


def launch_ranges(n_rows: int, work_per_row: int) -> list[range]:
    """Cut the rows into launches. The length is a power of two, so that layers share schedules."""
    if n_rows * work_per_row <= MAX_WORK_PER_LAUNCH // 2:
        return [range(n_rows)]
    length = 1 << max(MAX_WORK_PER_LAUNCH // work_per_row, SLAB).bit_length() - 1
    return [range(start, min(start + length, n_rows)) for start in range(0, n_rows, length)]


def joined(pieces: list[mx.array]) -> mx.array:
    """The results of those launches as one array."""
    return pieces[0] if len(pieces) == 1 else mx.concatenate(pieces)


def table_of(kernel_map: KernelMap | None) -> tuple[mx.array, bool]:
    """The neighbour table to read, and whether its taps run backwards."""
    if kernel_map is None:
        return absent(mx.int32), False
    flipped = is_flipped(kernel_map)
    return (kernel_map.T if flipped else kernel_map).cached(neighbor_table), flipped


def _unflipped(kernel_map: KernelMap) -> KernelMap:
    return kernel_map.T if is_flipped(kernel_map) else kernel_map


def slabs_of(kernel_map: KernelMap | None, rows: range) -> Slabs:
    """The slabs that go with `table_of`. Cached."""
    if kernel_map is None:
        return Slabs(absent(mx.int32), absent(mx.uint32))
    return _unflipped(kernel_map).cached(_mask_slabs, rows)


def packs_of(kernel_map: KernelMap, rows: range, n_slots: int) -> Packs:
    """The packs of ``n_slots`` rows that go with `table_of`. Cached."""
    return _unflipped(kernel_map).cached(_pack_links, rows, n_slots)


def lists_of(kernel_map: KernelMap) -> Lists:
    """The links by tap. They are cached, and a map shares them with its transpose."""
    if not kernel_map.transposed:
        return kernel_map.cached(_list_links)
    targets, sources, counts = kernel_map.T.cached(_list_links)
    return Lists(sources, targets, counts)


def has_lists(kernel_map: KernelMap) -> bool:
    """Whether `lists_of` has nothing to build."""
    return (kernel_map.T if kernel_map.transposed else kernel_map).holds(_list_links)


def identity_lists(n_rows: int) -> Lists:
    """One tap that links each row to itself. It has no count."""
    rows = mx.arange(n_rows + -n_rows % LINKS_PER_STEP, dtype=mx.int32)[None]
    return Lists(rows, rows, absent(mx.int32))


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
    return host_ints(*(ranks * min(n_ranks, _MASK_BITS) // n_ranks).tolist())


def sort_window(n_rows: int, volume: int) -> int:
    """How many rows are sorted together. Short windows are all sorted in one dispatch."""
    return min(n_rows, LONGEST_SINGLE_SORT) if volume <= _MOST_TAPS_FOR_WINDOWS else n_rows


def _sort_rows(kernel_map: KernelMap, rows: range) -> mx.array:
    window = sort_window(len(rows), kernel_map.volume)
    n_windows = ceil_div(len(rows), window)
    (ranks,) = _RANK(
        inputs=[kernel_map.cached(neighbor_table), _mask_bits(kernel_map)],
        sizes=(rows.start, len(rows), kernel_map.volume),
        threads=(n_windows * window,),
        outputs=[((n_windows, window), mx.uint32)],
    )
    return mx.argsort(ranks, axis=1)


def _sorted_rows(kernel_map: KernelMap, rows: range) -> tuple[list[mx.array], tuple[int, ...]]:
    """The arrays and the sizes of the shaders' `SortedRows`."""
    table, by_window = kernel_map.cached(neighbor_table), _sort_rows(kernel_map, rows)
    window_mask = -1 if len(by_window) == 1 else LONGEST_SINGLE_SORT - 1
    return [table, by_window], (rows.start, len(rows), kernel_map.volume, window_mask)


def _mask_slabs(kernel_map: KernelMap, rows: range) -> Slabs:
    inputs, sizes = _sorted_rows(kernel_map, rows)
    n_slabs, n_words = 2 * ceil_div(len(rows), 2 * SLAB), ceil_div(kernel_map.volume, _MASK_BITS)
    outputs = [((n_slabs * SLAB,), mx.int32), ((n_slabs, n_words), mx.uint32)]
    return Slabs(*_MASK(inputs=inputs, sizes=sizes, threads=(SIMD_WIDTH, n_slabs), outputs=outputs))


def _pack_links(kernel_map: KernelMap, rows: range, n_slots: int) -> Packs:
    inputs, sizes = _sorted_rows(kernel_map, rows)
    n_packs, volume = ceil_div(len(rows), n_slots), kernel_map.volume
    return Packs(
        *_PACK(
            inputs=inputs,
            sizes=(*sizes, n_slots),
            threads=(SIMD_WIDTH, n_packs),
            outputs=[
                ((n_packs * n_slots,), mx.int32),
                ((n_packs, volume + 2), mx.int32),
                ((n_packs, volume, n_slots), mx.uint32),
            ],
        )
    )


def _list_links(kernel_map: KernelMap) -> Lists:
    table, links = kernel_map.cached(neighbor_table), kernel_map.links
    n_rows, volume = kernel_map.n_out, kernel_map.volume
    is_mirrored = isinstance(links, SearchedLinks) and links.mirrored
    n_listed = ceil_div(volume, 2) if is_mirrored else volume
    sizes, n_runs = (n_rows, volume, n_listed, _ROWS_PER_RUN), ceil_div(n_rows, _ROWS_PER_RUN)
    threads, capacity = (n_listed, n_runs), n_rows + -n_rows % LINKS_PER_STEP
    (counts,) = _COUNT(
        inputs=[table], sizes=sizes, threads=threads, outputs=[((n_runs, n_listed), mx.int32)]
    )
    ends = mx.cumsum(counts, axis=0)
    targets, sources = _LIST(
        inputs=[table, ends],
        sizes=(*sizes, capacity),
        threads=threads,
        outputs=[((n_listed, capacity), mx.int32)] * 2,
        fill=0,
    )
    return Lists(targets, sources, ends[-1])
