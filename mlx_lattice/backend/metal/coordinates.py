"""Unique, lookup, neighbour tables and grouping, by the shaders of ``coordinates.metal``."""

import functools
import secrets

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import Shader, ceil_div, host_ints, optional
from mlx_lattice.backend.route import Coarsened, Unique
from mlx_lattice.backend.structures import (
    KernelMap,
    ParentLinks,
    RowIndex,
    SearchedLinks,
    TableLinks,
)

_INSERT = Shader("coordinates", "hash_insert")
_FIND = Shader("coordinates", "hash_find")
_FIRSTS = Shader("coordinates", "find_firsts")
_NUMBER = Shader("coordinates", "number_rows")
_DIVIDE = Shader("coordinates", "divide_rows")
_SEARCH = Shader("coordinates", "search_neighbors")
_INVERT = Shader("coordinates", "invert_links")
_SPREAD = Shader("coordinates", "spread_parents")
_GROUP = Shader("coordinates", "group_sorted")

_MAX_HASHED_ROWS = 1 << 29
# It decides where a row lies in a hash table, and no result depends on that.
_SEED = secrets.randbits(31)


def _hash_table(rows: mx.array, mask: mx.array | None) -> mx.array:
    n_rows, width = rows.shape
    if n_rows > _MAX_HASHED_ROWS:
        raise ValueError(
            f"There are {n_rows:,} coordinates, and Metal indexes at most {_MAX_HASHED_ROWS:,} "
            "at once; split the cloud."
        )
    n_slots = max(8, 1 << (2 * n_rows - 1).bit_length())
    return _INSERT(
        inputs=[rows, optional(mask, mx.bool_)],
        sizes=[mask is not None, n_slots - 1, _SEED],
        template={"WIDTH": width},
        threads=(n_rows,),
        outputs=[((n_slots,), mx.int32)],
        fill=-1,
    )[0]


def _index_table(index: RowIndex) -> mx.array:
    return _hash_table(index.rows, index.mask)


def _firsts(slots: mx.array, rows: mx.array, mask: mx.array | None) -> list[mx.array]:
    return _FIRSTS(
        inputs=[slots, rows, optional(mask, mx.bool_)],
        sizes=[mask is not None, slots.size - 1, _SEED],
        template={"WIDTH": rows.shape[1]},
        threads=rows.shape[:1],
        outputs=[(rows.shape[:1], mx.int32)] * 2,
    )


def _unique_rows(rows: mx.array, mask: mx.array | None) -> Unique:
    firsts, is_first = _firsts(_hash_table(rows, mask), rows, mask)
    return Unique(
        *_NUMBER(
            inputs=[firsts, mx.cumsum(is_first)],
            sizes=firsts.shape,
            threads=firsts.shape,
            outputs=[(firsts.shape, mx.int32), (firsts.shape, mx.int32), ((1,), mx.int32)],
        )
    )


def unique_rows(rows: mx.array, mask: mx.array | None) -> Unique:
    shaders = (_INSERT, _FIRSTS, _NUMBER)
    return trusted("unique_rows", shaders, _unique_rows, width=rows.shape[1])(rows, mask)


def _lookup_rows(index: RowIndex, queries: mx.array) -> mx.array:
    slots = index.cached(_index_table)
    return _FIND(
        inputs=[slots, index.rows, queries],
        sizes=[slots.size - 1, _SEED],
        template={"WIDTH": queries.shape[1]},
        threads=queries.shape[:1],
        outputs=[(queries.shape[:1], mx.int32)],
    )[0]


def lookup_rows(index: RowIndex, queries: mx.array) -> mx.array:
    run = trusted("lookup_rows", (_FIND, _INSERT), _lookup_rows, width=queries.shape[1])
    return run(index, queries)


def _count_distinct(index: RowIndex) -> mx.array:
    # The index keeps the hash table, for the searches that follow.
    return _firsts(index.cached(_index_table), index.rows, index.mask)[1].sum(keepdims=True)


def count_distinct(index: RowIndex) -> mx.array:
    width = index.rows.shape[1]
    return trusted("count_distinct", (_FIRSTS, _INSERT), _count_distinct, width=width)(index)


def _coarsen(index: RowIndex, stride: tuple[int, ...]) -> Coarsened:
    cells, taps = _DIVIDE(
        inputs=[index.rows, host_ints(1, *stride)],
        sizes=index.rows.shape[1:],
        threads=(len(index),),
        outputs=[(index.rows.shape, mx.int32), ((len(index),), mx.int32)],
    )
    first_rows, parents, count = unique_rows(cells, index.mask)
    return Coarsened(cells[first_rows], ParentLinks(parents, taps), count)


def coarsen(index: RowIndex, stride: tuple[int, ...]) -> Coarsened:
    return trusted("coarsen", (_DIVIDE,), _coarsen)(index, stride)


@functools.lru_cache(maxsize=64)
def _with_batch_column(volume: int, offset_bytes: bytes) -> mx.array:
    offsets = np.frombuffer(offset_bytes, np.int32).reshape(volume, -1)
    return host_ints(*np.pad(offsets, ((0, 0), (1, 0))).ravel().tolist())


def _search_table(kernel_map: KernelMap) -> mx.array:
    links, volume = kernel_map.links, kernel_map.volume
    assert isinstance(links, SearchedLinks)
    source, target, mirrored = links.source, links.target, links.mirrored
    slots = source.cached(_index_table)
    stride = host_ints(1, *links.stride)
    offsets = _with_batch_column(volume, links.offsets.astype(np.int32).tobytes())
    mask = optional(target.mask, mx.bool_)
    return _SEARCH(
        inputs=[slots, source.rows, target.rows, mask, stride, offsets],
        sizes=[target.mask is not None, slots.size - 1, _SEED, volume, mirrored],
        template={"WIDTH": source.rows.shape[1]},
        threads=(ceil_div(volume, 2) if mirrored else volume, len(target)),
        outputs=[((len(target), volume), mx.int32)],
        fill=-1,
    )[0]


def search_table(kernel_map: KernelMap) -> mx.array:
    assert isinstance(kernel_map.links, SearchedLinks)
    width = kernel_map.links.source.rows.shape[1]
    return trusted("search_table", (_SEARCH, _INSERT), _search_table, width=width)(kernel_map)


def _derived_table(kernel_map: KernelMap) -> mx.array:
    outputs = [((kernel_map.n_out, kernel_map.volume), mx.int32)]
    if isinstance(kernel_map.links, ParentLinks):
        if kernel_map.transposed:
            threads = (kernel_map.volume, kernel_map.n_out)
            return _SPREAD(
                inputs=kernel_map.links, sizes=threads[:1], threads=threads, outputs=outputs
            )[0]
        (links, taps), width = kernel_map.links, 1
    else:
        links, taps, width = kernel_map.T.cached(neighbor_table), None, kernel_map.volume
    return _INVERT(
        inputs=[links, optional(taps, mx.int32)],
        sizes=[width, taps is not None, kernel_map.volume],
        threads=(width, kernel_map.n_in),
        outputs=outputs,
        fill=-1,
    )[0]


def is_flipped(kernel_map: KernelMap) -> bool:
    """Whether the map's table is that of its transpose, with the taps in reverse order."""
    links = kernel_map.links
    return kernel_map.transposed and isinstance(links, SearchedLinks) and links.mirrored


def neighbor_table(kernel_map: KernelMap) -> mx.array:
    links = kernel_map.links
    if is_flipped(kernel_map):
        return kernel_map.T.cached(neighbor_table)[:, ::-1]
    if not (kernel_map.transposed or isinstance(links, ParentLinks)):
        return links.table if isinstance(links, TableLinks) else search_table(kernel_map)
    return trusted("neighbor_table", (_INVERT, _SPREAD), _derived_table)(kernel_map)


def _group_by(keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
    unsigned = keys.astype(mx.int32).view(mx.uint32)
    offsets, positions = _GROUP(
        inputs=[unsigned, mx.argsort(unsigned)],
        sizes=[keys.size, n_groups],
        threads=(max(keys.size, n_groups + 1),),
        outputs=[((n_groups + 1,), mx.int32), (keys.shape, mx.int32)],
    )
    return offsets, positions


def group_by(keys: mx.array, n_groups: int) -> tuple[mx.array, mx.array]:
    return trusted("group_by", (_GROUP,), _group_by)(keys, n_groups)
